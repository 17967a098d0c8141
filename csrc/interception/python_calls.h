// Stands in front of functions that torch defines in C++ and the job calls from Python. None adds a frame.
#pragma once

#include "python/describer.h"

namespace commtrace {

// Swaps the C function behind the autograd engine's run_backward. Both need the GIL.
void hookBackward(py::handle method);
void unhookBackward(py::handle method);

// For a function whose result is a future that ends with its first argument: a Work, a future, or a list of
// futures. `owner` is its class, or None.
py::object wrapFutureMaker(py::object original, py::handle owner);
py::object wrapFutureWait(py::object original, py::handle owner);

}  // namespace commtrace
