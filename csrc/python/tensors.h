// Questions about Python objects that may be tensors. None of them runs Python.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "hot_path.h"

namespace commtrace {

inline bool isTensor(pybind11::handle object) {
  return object && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// Among these objects, and in those of them that are lists or tuples.
COMMTRACE_APART inline bool anyRequiresGrad(PyObject* const* objects, Py_ssize_t count) {
  return std::any_of(objects, objects + count, [](PyObject* object) {
    return PyList_CheckExact(object) || PyTuple_CheckExact(object)
               ? anyRequiresGrad(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object))
               : isTensor(object) && THPVariable_Unpack(object).requires_grad();
  });
}

}  // namespace commtrace
