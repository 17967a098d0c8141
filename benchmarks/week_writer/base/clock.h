// Takes the place of the tracer's clock, so that a week need not take one.
#pragma once

#include <cstdint>
#include <ctime>

namespace commtrace {

inline int64_t simulatedTime = 1'000'000'000;

inline int64_t now() { return simulatedTime; }
inline int64_t readClock(clockid_t) { return 1'750'000'000'000'000'000 + simulatedTime; }

}  // namespace commtrace
