#include "interception/python_calls.h"

#include <torch/csrc/autograd/graph_task.h>

#include "causes/spans.h"
#include "collectives/future_waits.h"
#include "collectives/traced_work.h"
#include "session/session.h"

namespace commtrace {
namespace {

PyCFunction plainBackward = nullptr;

PyObject* hookedBackward(PyObject* engine, PyObject* arguments, PyObject* keywords) {
  const auto run = reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(plainBackward));
  const auto session = Session::currentUnderGil();
  // A reentrant checkpoint runs one pass inside another.
  if (!session || torch::autograd::get_current_graph_task_id() >= 0) {
    return run(engine, arguments, keywords);
  }
  Span span;
  session->guard([&] { span.begin(*session, format::SpanKind::Backward); });
  PyObject* result = run(engine, arguments, keywords);
  endReducerWaits(*session);
  span.end(Lock(), *session);
  return result;
}

PyCFunction& functionBehind(py::handle method) {
  PyMethodDef* definition = Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)
                                ? reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method
                                : nullptr;
  if (definition == nullptr || definition->ml_flags != (METH_VARARGS | METH_KEYWORDS)) {
    throw py::type_error("cannot follow " + py::repr(method).cast<std::string>() + ": not a C method");
  }
  return definition->ml_meth;
}

// Those whose end `object` stands for.
Calls callsBehind(Session& session, py::handle object) {
  Calls calls;
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(object.ptr()); ++index) {
      PyObject* future = PySequence_Fast_GET_ITEM(object.ptr(), index);
      if (const Calls* known = session.part<FutureWaits>().byPythonFuture.find(future)) {
        calls.append(*known);
      }
    }
  } else if (const Calls* known = session.part<FutureWaits>().byPythonFuture.find(object.ptr())) {
    calls = *known;
  }
  return calls;
}

Calls callsOfWork(py::handle object) {
  const auto* work = py::isinstance<c10d::Work>(object) ? object.cast<c10d::Work*>() : nullptr;
  return work ? callsOf(*work) : Calls();
}

}  // namespace

void hookBackward(py::handle method) {
  PyCFunction& function = functionBehind(method);
  plainBackward = plainBackward ? plainBackward : function;
  function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(hookedBackward));
}

void unhookBackward(py::handle method) { functionBehind(method) = plainBackward; }

py::object wrapFutureMaker(py::object original, py::handle owner) {
  const auto make = [original](const py::args& arguments, const py::kwargs& keywords) {
    py::object future = original(*arguments, **keywords);
    if (const auto session = Session::currentUnderGil(); session && !arguments.empty()) {
      session->guard([&] {
        Calls calls = callsBehind(*session, arguments[0]);
        if (calls.empty()) {
          calls = callsOfWork(arguments[0]);
        }
        if (PyObject* weak = calls.empty() ? nullptr : weakReferenceOrNull(future.ptr())) {
          session->part<FutureWaits>().byPythonFuture.insert(future.ptr(), weak, std::move(calls));
        }
      });
    }
    return future;
  };
  return owner.is_none() ? py::cpp_function(make) : py::cpp_function(make, py::is_method(owner));
}

py::object wrapFutureWait(py::object original, py::handle owner) {
  const auto wait = [original](const py::args& arguments, const py::kwargs& keywords) {
    const auto session = Session::currentUnderGil();
    const Calls calls = session && !arguments.empty() ? callsBehind(*session, arguments[0]) : Calls();
    const TimedWait timed(calls);
    return original(*arguments, **keywords);
  };
  return py::cpp_function(wait, py::is_method(owner));
}

}  // namespace commtrace
