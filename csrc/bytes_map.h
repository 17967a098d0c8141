#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

namespace commtrace {

struct BytesHash {
  using is_transparent = void;
  size_t operator()(std::string_view bytes) const { return std::hash<std::string_view>{}(bytes); }
};

// Looked up by a view, so that a hit allocates nothing.
template <class Value>
using BytesMap = std::unordered_map<std::string, Value, BytesHash, std::equal_to<>>;

}  // namespace commtrace
