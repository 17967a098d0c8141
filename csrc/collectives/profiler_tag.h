#pragma once

#include <optional>

#include "collectives/call.h"
#include "param_comms.h"

namespace commtrace {

// Opens the record_param_comms scope that NCCL would, if a profiler is active and the backend opens none.
void tagForProfiler(std::optional<detail::ProfilerScope>& scope, const Operator& op, Arguments arguments,
                    const Message& message, const Call& call);

detail::GroupLabel labelOf(const std::string& name, const std::string& description, int size,
                           const std::vector<int64_t>& ranks);

}  // namespace commtrace
