#pragma once

#include <memory>

#include "collectives/call.h"
#include "param_comms.h"

namespace commtrace {

// Whether a profiler is active, and the backend gives it no tag of its own.
inline bool needsProfilerTag(const Call& call) {
  return !call.site().tagsProfilerItself && at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
}

// Opens the record_param_comms scope that NCCL would.
COMMTRACE_RARE std::unique_ptr<detail::ProfilerScope> tagForProfiler(const Operator& op, Arguments arguments,
                                                                     const Message& message,
                                                                     const Call& call);

detail::GroupLabel labelOf(const std::string& name, const std::string& description, int size,
                           const std::vector<int64_t>& ranks);

}  // namespace commtrace
