#pragma once

#include "python/describer.h"

namespace commtrace {

template <class Class>
using Shared = py::class_<Class, std::shared_ptr<Class>>;

// Adds what Python needs to describe causes, and to hook the functions behind them.
void bindCauses(py::module_& module);

}  // namespace commtrace
