// Stands in for a backend's Work, to time its waits. Everything is forwarded.
#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "collectives/call.h"

namespace commtrace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Decides when a call is over, from what its Work is seen to do.
class Completion {
 public:
  virtual ~Completion() = default;

  virtual void beforeWait() {}
  // Only after a wait that succeeded.
  virtual void afterWait(int64_t /*began*/, int64_t /*ended*/) {}
  virtual void waitFailed(std::string_view /*error*/) {}
  // is_completed() was true.
  virtual void seenComplete() {}
  // The caller has let go of the Work.
  virtual void dropped() {}
};

c10::intrusive_ptr<c10d::Work> traceWork(c10::intrusive_ptr<c10d::Work> inner, Calls calls,
                                         std::unique_ptr<Completion> completion);

// Empty for a Work that is not the tracer's.
Calls callsOf(const c10d::Work& work);

// A Work that is kept, but still unused when a trace ends, counts there as one that was dropped.
void abandonUnusedWorks(const Lock& lock, const Recording& ending);

// An exception's message, without torch's C++ backtrace.
COMMTRACE_RARE std::string messageOf(const std::exception_ptr& error);

}  // namespace commtrace
