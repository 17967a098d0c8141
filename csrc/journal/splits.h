#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace commtrace {

using Splits = std::optional<std::vector<int64_t>>;

// The value of an attachment. Splits are whole rows of a tensor, so each is stored as a count of one unit.
std::string packSplits(const Splits& in, const Splits& out);

}  // namespace commtrace
