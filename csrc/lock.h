#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "hot_path.h"

namespace commtrace {

// One mutex guards all of the tracer's shared state. The GIL comes before it: never take the GIL, run Python
// or call a backend while holding it. Functions that need it held take a `const Lock&` as proof.
//
// It is a bare futex because a collective takes it several times, and std::mutex costs twice as much. Having
// no destructor, it also serves a backend's thread that finishes a call while the process exits.
class Lock {
 public:
  Lock() { acquire(); }
  Lock(const Lock&) = delete;
  ~Lock() { release(); }

  static void acquire() {
    int expected = kFree;
    if (!state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire)) {
      await();
    }
  }

  static void release() {
    if (state_.exchange(kFree, std::memory_order_release) == kAwaited) {
      wake();
    }
  }

 private:
  enum { kFree, kHeld, kAwaited };

  COMMTRACE_RARE static void await() {
    while (state_.exchange(kAwaited, std::memory_order_acquire) != kFree) {
      syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, kAwaited, nullptr);
    }
  }
  COMMTRACE_RARE static void wake() { syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1); }

  static inline std::atomic<int> state_{kFree};
};

}  // namespace commtrace
