// The CPU time and the I/O of this process, which tell a rank that is working from one that is stuck.
#pragma once

#include <array>

#include "journal/format.h"

namespace commtrace {

// Of the whole process but for the calling thread, and of its main thread.
std::array<format::Sample, 2> sampleUsage(int64_t time);

}  // namespace commtrace
