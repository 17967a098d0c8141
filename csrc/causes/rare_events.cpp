#include "causes/rare_events.h"

#include "causes/cause_tables.h"
#include "session/session.h"

namespace commtrace {
namespace {

// One of these functions may do its work through another.
thread_local bool isCreatingGroup = false;

std::optional<int64_t> announceCreation(Session& session, PyObject* function, PyObject* const* arguments,
                                        size_t count, PyObject* keywords) {
  return session.describer.ask([&](py::handle describer) {
    const py::tuple names = keywords ? py::reinterpret_borrow<py::tuple>(keywords) : py::tuple();
    py::list values;
    for (size_t index = 0; index < PyVectorcall_NARGS(count) + names.size(); ++index) {
      values.append(py::handle(arguments[index]));
    }
    return describer.attr("group_creation_began")(py::handle(function), values, names).cast<int64_t>();
  });
}

}  // namespace

PyObject* callGroupCreation(vectorcallfunc plain, PyObject* function, PyObject* const* arguments,
                            size_t count, PyObject* keywords) {
  const auto session = Session::currentUnderGil();
  if (!session || isCreatingGroup) {
    return plain(function, arguments, count, keywords);
  }
  try {
    std::optional<int64_t> id;
    session->guard([&] { id = announceCreation(*session, function, arguments, count, keywords); });
    isCreatingGroup = true;
    auto result = py::reinterpret_steal<py::object>(plain(function, arguments, count, keywords));
    isCreatingGroup = false;
    if (id) {
      py::error_scope raised;
      PyErr_NormalizeException(&raised.type, &raised.value, &raised.trace);
      session->guard([&] {
        session->describer.tell("group_creation_ended", *id, py::handle(function),
                                py::handle(result ? result.ptr() : Py_None),
                                py::handle(raised.value ? raised.value : Py_None));
      });
    }
    return result.release().ptr();
  } catch (py::error_already_set& interrupt) {
    return raiseInPython(interrupt);
  }
}

void noteReducedParameters(Session& session, PyObject* parameters) {
  // The unit's method has called a decorator, which is calling the reduction.
  CommtraceFrame frames[kCommtraceMostFrames];
  const bool hasCaller = commtraceOwnFrames(frames) > 1 && frames[1].code->co_argcount > 0;
  PyObject* unit = hasCaller ? commtraceFrameLocal(frames[1].frame, 0, 0) : nullptr;
  if (unit == nullptr || !PyList_Check(parameters)) {
    return;
  }
  uint64_t hash = 0;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(parameters); ++index) {
    hash = mixHash(hash + 1, reinterpret_cast<uintptr_t>(PyList_GET_ITEM(parameters, index)));
  }
  WeakMap<uint64_t>& last = session.part<CauseTables>().reducedParameters;
  if (uint64_t* known = last.find(unit)) [[likely]] {
    if (std::exchange(*known, hash) == hash) [[likely]] {
      return;
    }
  } else if (PyObject* weak = weakReferenceOrNull(unit)) {
    last.insert(unit, weak, hash);
  } else {
    return;
  }
  session.describer.tell("reduced_parameters_changed", py::handle(unit), py::handle(parameters));
}

}  // namespace commtrace
