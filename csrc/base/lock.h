#pragma once

#include <mutex>

namespace commtrace {

// One mutex guards all of the tracer's shared state. The GIL comes before it: never take the GIL, run Python
// or call a backend while holding it. Functions that need it held take a `const Lock&` as proof.
class Lock {
 public:
  Lock() { acquire(); }
  Lock(const Lock&) = delete;
  ~Lock() { release(); }

  static void acquire() { mutex_.lock(); }
  static void release() { mutex_.unlock(); }

 private:
  // A backend's thread may finish a call while the process exits.
  static_assert(std::is_trivially_destructible_v<std::mutex>);
  static inline constinit std::mutex mutex_;
};

}  // namespace commtrace
