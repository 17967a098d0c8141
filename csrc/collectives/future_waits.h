// Waits on a call's future, which pass its Work by. A future's wait() is inline and not virtual, so it is
// timed from outside: for Python by wrapping the method, and for DDP's reducer by seeing its thread go to
// sleep among the callbacks that end a backward pass.
#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "collectives/call.h"

namespace commtrace {

struct FutureWaits {
  FutureWaits(const Lock& lock, Definitions& definitions) : ddp(definitions.string(lock, "ddp")) {}

  // A call of DDP's whose future the reducer has yet to wait for.
  struct Reduction {
    std::shared_ptr<Call> call;
    uintptr_t future;     // only compared
    int64_t reached = 0;  // the earliest that the reducer can have come to it
    bool waited = false;
  };

  const Id ddp;                   // the cause
  WeakMap<Calls> byPythonFuture;  // guarded by the GIL
  // Guarded by the tracer's lock.
  std::vector<Reduction> reductions;
  int lastGraphTask = -1;
};

// Once for the process. If torch's library does not allow it, DDP's waits stay unknown.
void hookSleeps();

// Somebody has asked the Work of these calls for its future.
void futureTaken(const Calls& calls, const c10::ivalue::Future& future);
// The outermost backward pass is over, and so are the reducer's waits.
void endReducerWaits(Session& session);

// A wait that is known to be for these calls, from its construction until `end` or its destruction.
class TimedWait {
 public:
  explicit TimedWait(const Calls& calls);
  TimedWait(const TimedWait&) = delete;
  ~TimedWait() { end(); }

  int64_t began() const { return began_; }
  int64_t end();

 private:
  const Calls& calls_;
  const int64_t began_ = now();
  int64_t ended_ = 0;
  const int finishingTask_;
};

}  // namespace commtrace
