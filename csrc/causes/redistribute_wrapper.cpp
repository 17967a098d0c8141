#include "causes/redistribute_wrapper.h"

#include <c10/core/GradMode.h>

#include "causes/cause_tables.h"
#include "causes/traced_redistribution.h"
#include "session/session.h"

namespace commtrace {
namespace {

// DTensor counts an operator's arguments with their lists flattened.
py::handle flatArgument(PyObject* arguments, int64_t index) {
  for (Py_ssize_t position = 0; position < PyTuple_GET_SIZE(arguments); ++position) {
    PyObject* argument = PyTuple_GET_ITEM(arguments, position);
    const bool isList = PyList_Check(argument) || PyTuple_Check(argument);
    const int64_t size = isList ? PySequence_Fast_GET_SIZE(argument) : 1;
    if (index < size) {
      return isList ? PySequence_Fast_GET_ITEM(argument, index) : argument;
    }
    index -= size;
  }
  return {};
}

bool readShape(py::handle spec, c10::SmallVector<int64_t, 8>& shape) {
  // A named tuple that begins with the shape.
  const py::object meta = attributeOrNull(spec, kAttribute.tensorMeta);
  const bool hasFields = meta && PyTuple_Check(meta.ptr()) && PyTuple_GET_SIZE(meta.ptr()) > 0;
  PyObject* sizes = hasFields ? PyTuple_GET_ITEM(meta.ptr(), 0) : Py_None;
  if (!PyTuple_Check(sizes)) [[unlikely]] {
    return false;
  }
  for (Py_ssize_t dim = 0; dim < PyTuple_GET_SIZE(sizes); ++dim) {
    PyObject* size = PyTuple_GET_ITEM(sizes, dim);
    if (!PyLong_Check(size)) [[unlikely]] {
      return false;
    }
    shape.push_back(PyLong_AsSsize_t(size));
  }
  return true;
}

// What the callers' frames know of a redistribution and its own arguments do not.
struct Request : RedistributionInput {
  Request(const CallStack& stack, py::handle local) {
    const StackInfo& info = stack.info();
    PyObject* index = stack.local(info.argumentIndex);
    if (index == nullptr || !PyLong_Check(index)) {
      // Before any cast to the dtype of the collective.
      dtensor = stack.local(info.tensor);
      const py::object own = attributeOrNull(dtensor, kAttribute.localTensor);
      data = dataOf(isTensor(own) ? py::handle(own) : local);
      return;
    }
    data = dataOf(local);
    argumentIndex = PyLong_AsSsize_t(index);
    op = attributeOrNull(stack.local(info.operatorSchema), kAttribute.op);
    PyObject* arguments = stack.local(info.arguments);
    if (arguments == nullptr || !PyTuple_Check(arguments)) [[unlikely]] {
      return;
    }
    madeNode = c10::GradMode::is_enabled() &&
               anyRequiresGrad(PySequence_Fast_ITEMS(arguments), PyTuple_GET_SIZE(arguments));
    const auto holdsLocal = [&](py::handle candidate) {
      return isTensor(candidate) && attributeOrNull(candidate, kAttribute.localTensor).is(local);
    };
    if (const py::handle flat = flatArgument(arguments, argumentIndex); holdsLocal(flat)) [[likely]] {
      dtensor = flat;
    } else if (argumentIndex < PyTuple_GET_SIZE(arguments) &&
               holdsLocal(PyTuple_GET_ITEM(arguments, argumentIndex))) {
      // Lists of numbers are flattened only for operators that also take a list of tensors.
      dtensor = PyTuple_GET_ITEM(arguments, argumentIndex);
    }
  }

  py::object op;
};

void beginRedistribute(Session& session, TracedRedistribution& traced, py::handle local, py::handle src,
                       py::handle dst) {
  const CallStack stack(session);
  Request request(stack, local);
  auto layout = session.part<CauseTables>().layouts.find(session.describer, src, dst,
                                                         THPVariable_Unpack(local.ptr()).scalar_type(),
                                                         request.op, request.argumentIndex);
  if (!layout) [[unlikely]] {
    return;
  }
  c10::SmallVector<int64_t, 8> sizes;
  const auto shape = readShape(src, sizes) ? std::optional<c10::IntArrayRef>(sizes) : std::nullopt;
  traced.begin(stack, std::move(layout), shape, std::move(request));
}

// One of the first three parameters, whether it came by position or by name.
PyObject* parameterOf(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords, int position) {
  constexpr const char* kNames[] = {"local_tensor", "current_spec", "target_spec"};
  if (position < count) [[likely]] {
    return arguments[position];
  }
  for (Py_ssize_t index = 0; keywords != nullptr && index < PyTuple_GET_SIZE(keywords); ++index) {
    if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, index), kNames[position]) == 0) {
      return arguments[count + index];
    }
  }
  return nullptr;
}

// Python follows these, for the debug layer and to label what the compiler makes of them.
COMMTRACE_RARE PyObject* redistributeOnlyTraced(Session& session, const std::array<py::handle, 3>& parameters,
                                                c10::function_ref<PyObject*()> redistribute) {
  const auto& [local, src, dst] = parameters;
  session.describer.tell("fake_redistribution_started", local, src, dst);
  auto result = py::reinterpret_steal<py::object>(redistribute());
  const py::error_scope keepsTheException;
  session.describer.tell("fake_redistribution_ended", !result);
  return result.release().ptr();
}

COMMTRACE_HOT PyObject* redistributeTraced(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                                           PyObject* keywords) {
  const auto redistribute = [&] { return PyObject_Vectorcall(original, arguments, count, keywords); };
  const auto session = Session::currentUnderGil();
  const py::handle local = parameterOf(arguments, count, keywords, 0);
  const py::handle src = parameterOf(arguments, count, keywords, 1);
  const py::handle dst = parameterOf(arguments, count, keywords, 2);
  if (!session || !isTensor(local) || !src || !dst) [[unlikely]] {
    return redistribute();
  }
  try {
    if (isOnlyTraced(THPVariable_Unpack(local.ptr())) && !session->recordsMetaTensors()) {
      return redistributeOnlyTraced(*session, {local, src, dst}, redistribute);
    }
    TracedRedistribution traced(*session);
    session->guard([&] { beginRedistribute(*session, traced, local, src, dst); });
    auto result = py::reinterpret_steal<py::object>(redistribute());
    session->guard([&] { traced.end(result.ptr()); });
    return result.release().ptr();
  } catch (py::error_already_set& interrupt) {
    return raiseInPython(interrupt);
  }
}

}  // namespace

py::object wrapRedistribute(py::handle original) {
  static PyMethodDef method{"redistribute_local_tensor",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(redistributeTraced)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, original.ptr()));
}

}  // namespace commtrace
