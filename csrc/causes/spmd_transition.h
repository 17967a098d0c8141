// Records the transitions of the spmd_types package as redistributions.
#pragma once

#include <Python.h>

#include "base/hot_path.h"

namespace commtrace {

// Calls `function`, whose signature begins `(x, axis, *, src, dst`, through `plain`.
COMMTRACE_HOT PyObject* callSpmdTransition(vectorcallfunc plain, PyObject* function,
                                           PyObject* const* arguments, size_t count, PyObject* keywords);

}  // namespace commtrace
