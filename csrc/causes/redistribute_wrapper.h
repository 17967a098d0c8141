#pragma once

#include "python/describer.h"

namespace commtrace {

// A stand-in for DTensor's redistribute_local_tensor that records each call. It adds no Python frame.
py::object wrapRedistribute(py::handle original);

}  // namespace commtrace
