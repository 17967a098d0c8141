// Questions about Python objects that may be tensors. None of them runs Python.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <span>

namespace commtrace {

inline bool isTensor(pybind11::handle object) {
  auto* tensorType = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  if (!object) [[unlikely]] {
    return false;
  }
  // These spare most objects a search through their bases.
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (type == tensorType || type->tp_base == tensorType) [[likely]] {
    return true;
  }
  return type->tp_basicsize >= tensorType->tp_basicsize && PyType_IsSubtype(type, tensorType);
}

// Among these objects, and in those of them that are lists or tuples.
inline bool anyRequiresGrad(PyObject* const* objects, Py_ssize_t count) {
  const auto requiresGrad = [](PyObject* object) {
    return isTensor(object) && THPVariable_Unpack(object).requires_grad();
  };
  for (PyObject* object : std::span(objects, count)) {
    const bool isList = PyList_CheckExact(object) || PyTuple_CheckExact(object);
    for (PyObject* item : isList ? std::span(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object))
                                 : std::span(&object, 1)) {
      if (requiresGrad(item)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace commtrace
