// The way back into Python, for what is met for the first time: a stack, a module, a layout, a group.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "base/hot_path.h"
#include "python/signals.h"

namespace commtrace {

namespace py = pybind11;

// The attributes that are read at each call.
struct AttributeNames {
  PyObject* const allNames = PyUnicode_InternFromString("all_names");
  PyObject* const dim = PyUnicode_InternFromString("dim");
  PyObject* const elem = PyUnicode_InternFromString("elem");
  PyObject* const localTensor = PyUnicode_InternFromString("_local_tensor");
  PyObject* const mesh = PyUnicode_InternFromString("mesh");
  PyObject* const meshStack = PyUnicode_InternFromString("mesh_stack");
  PyObject* const op = PyUnicode_InternFromString("op");
  PyObject* const placements = PyUnicode_InternFromString("placements");
  PyObject* const stageIndex = PyUnicode_InternFromString("stage_index");
  PyObject* const tensorMeta = PyUnicode_InternFromString("tensor_meta");
};
// Made while Python imports the library, and never released.
inline const AttributeNames kAttribute;

// A null object, and no error, where the attribute is missing.
inline py::object attributeOrNull(py::handle object, PyObject* name) {
  const SignalsHeld held;  // it may be a property
  auto value = py::reinterpret_steal<py::object>(object ? PyObject_GetAttr(object.ptr(), name) : nullptr);
  if (!value) [[unlikely]] {
    PyErr_Clear();
  }
  return value;
}

// For a function that Python calls: raises there what the describer has passed on.
COMMTRACE_RARE inline PyObject* raiseInPython(py::error_already_set& error) {
  error.restore();
  return nullptr;
}

// Wraps commtrace.capture.describer.Describer. Only threads that are running Python may ask it: one that is
// not could be awaited by a thread that holds the GIL.
class Describer {
 public:
  // Both need the GIL.
  void attach(py::object describer);
  void detach();

  // Returns `question(describer)`, or nothing once detached or if it fails, which is reported once. The job's
  // signal handlers wait until it is over. The tracer's lock must not be held.
  template <class Question>
  COMMTRACE_APART auto ask(Question&& question) -> std::optional<decltype(question(py::handle()))> {
    const py::gil_scoped_acquire gil;
    const auto describer = py::reinterpret_borrow<py::object>(describer_);
    if (!describer) {
      return std::nullopt;
    }
    const SignalsHeld held;
    const HiddenFromDynamo hidden(setEvalFrame_);
    try {
      return question(describer);
    } catch (const py::error_already_set& error) {
      // No fault is of another kind. Another thread has thrown it into this one, to stop the job.
      if (!error.matches(PyExc_Exception)) {
        throw;
      }
      warn(error.what());
    } catch (const std::exception& error) {
      warn(error.what());
    }
    return std::nullopt;
  }

  // Calls a method for its effect.
  template <class... Arguments>
  COMMTRACE_RARE void tell(const char* method, const Arguments&... arguments) {
    ask([&](py::handle describer) { return describer.attr(method)(arguments...).is_none(); });
  }

 private:
  // Inside torch.compile, Dynamo would compile our frames as if they were the job's.
  class HiddenFromDynamo {
   public:
    explicit HiddenFromDynamo(py::handle setEvalFrame);
    HiddenFromDynamo(const HiddenFromDynamo&) = delete;
    ~HiddenFromDynamo();

   private:
    py::handle setEvalFrame_;
    py::object previous_;
  };

  void warn(const char* error);

  // Plain handles, because a backend's thread may be the one to destroy the session.
  py::handle describer_;
  py::handle setEvalFrame_;
  bool warned_ = false;
};

}  // namespace commtrace
