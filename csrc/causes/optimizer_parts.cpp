#include "causes/optimizer_parts.h"

#include <ATen/SequenceNumber.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

namespace commtrace {
namespace {

PyObject* listIn(PyObject* dict, const char* key) {
  PyObject* value = dict && PyDict_Check(dict) ? PyDict_GetItemString(dict, key) : nullptr;
  return value && PyList_Check(value) ? value : nullptr;
}

std::vector<const void*> firstParameters(PyObject* optimizer) {
  const auto fields =
      pybind11::reinterpret_steal<pybind11::object>(PyObject_GenericGetDict(optimizer, nullptr));
  PyErr_Clear();
  PyObject* groups = listIn(fields.ptr(), "param_groups");
  std::vector<const void*> found;
  for (Py_ssize_t index = 0; groups != nullptr && index < PyList_GET_SIZE(groups); ++index) {
    PyObject* parameters = listIn(PyList_GET_ITEM(groups, index), "params");
    if (parameters != nullptr && PyList_GET_SIZE(parameters) > 0) {
      found.push_back(PyList_GET_ITEM(parameters, 0));
    }
  }
  return found;
}

}  // namespace

bool OptimizerParts::continuesStep(PyObject* optimizer, const PyObject* weak) {
  const std::vector<const void*> groups = firstParameters(optimizer);
  const auto wasStepped = [&](const void* group) { return groupsStepped_.contains(group); };
  const bool continues = weak == optimizer_ && nextNode_ == at::sequence_number::peek() && !groups.empty() &&
                         std::ranges::none_of(groups, wasStepped);
  if (!continues) {
    groupsStepped_.clear();
  }
  groupsStepped_.insert(groups.begin(), groups.end());
  optimizer_ = weak;
  nextNode_ = at::sequence_number::peek();
  return continues;
}

}  // namespace commtrace
