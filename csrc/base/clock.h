#pragma once

#include <cstdint>
#include <ctime>

namespace commtrace {

inline int64_t readClock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

// The journal's clock, which is also Python's time.monotonic_ns().
inline int64_t now() { return readClock(CLOCK_MONOTONIC); }

}  // namespace commtrace
