// Sees where torch hands a call to NCCL. Only there is it known which stream the kernel runs on, and only
// there can marks go right around it: after the communicator's set-up, and after the stream's wait for the
// input.
#pragma once

#include "device/imports.h"

namespace commtrace {

// Does nothing on a build of torch without CUDA, or with NCCL linked in statically.
void hookNccl(const Imports& torchCuda);
bool isNcclHooked();

}  // namespace commtrace
