#pragma once

#include <mutex>

namespace commtrace {

// One mutex guards all of the tracer's shared state. The GIL comes before it: never take the GIL, run Python
// or call a backend while holding it. Functions that need it held take a `const Lock&` as proof.
class Lock {
 public:
  Lock() { mutex().lock(); }
  Lock(const Lock&) = delete;
  ~Lock() { mutex().unlock(); }

  static std::mutex& mutex() {
    // Never destroyed: a backend's threads may finish a call after static destructors have run.
    static auto* const instance = new std::mutex;
    return *instance;
  }
};

}  // namespace commtrace
