#include "causes/spmd_axes.h"

#include <pybind11/stl.h>

#include "python/weak_map.h"
#include "session/session.h"

namespace commtrace {

// Stands for the mesh by its dict of names, which is made with its groups and does not hold them.
py::object SpmdAxes::currentMesh() const {
  const py::object stack = attributeOrNull(threadState_, kAttribute.meshStack);
  const Py_ssize_t depth = stack && PyList_Check(stack.ptr()) ? PyList_GET_SIZE(stack.ptr()) : 0;
  return attributeOrNull(depth > 0 ? PyList_GET_ITEM(stack.ptr(), depth - 1) : nullptr, kAttribute.allNames);
}

SpmdAxis SpmdAxes::find(Session& session, py::handle axis) {
  const Known* found = valueOf(known_, axis.ptr());
  if (found == nullptr || (found->isGroup && !isAlive(found->axis))) [[unlikely]] {
    return learn(session, axis);
  }
  const Known known = *found;
  // Only the mesh keeps alive the group that a name stood for.
  if (!known.isGroup && currentMesh().ptr() != known.mesh) {
    return learn(session, axis);
  }
  auto group = session.part<Groups>().find(session, *known.group, true);
  if (const Id dimension = known.isGroup ? (Lock(), group->dimension) : 0; dimension != 0) [[likely]] {
    return {std::move(group), dimension};
  }
  const bool holds = !known.isGroup || currentMesh().ptr() == known.mesh;
  return holds ? SpmdAxis{std::move(group), known.name} : learn(session, axis);
}

SpmdAxis SpmdAxes::learn(Session& session, py::handle axis) {
  using Answer = std::optional<std::tuple<uintptr_t, Id, bool>>;
  const auto question = [&](py::handle describer) {
    threadState_ = describer.attr("spmd_thread_state")();
    return describer.attr("spmd_axis")(axis).cast<Answer>();
  };
  const Answer answer = session.describer.ask(question).value_or(std::nullopt);
  if (!answer) {
    return {};
  }
  const auto [address, name, isGroup] = *answer;
  auto* group = reinterpret_cast<c10d::ProcessGroup*>(address);
  // A job that builds a name anew for each call would fill this for ever.
  if (known_.size() >= 256) {
    releasePython();
  }
  if (PyObject* held = isGroup ? weakReferenceOrNull(axis.ptr()) : axis.inc_ref().ptr()) {
    const Known fresh{held, currentMesh().release().ptr(), isGroup, group, name};
    const Known stale = std::exchange(known_[axis.ptr()], fresh);
    Py_XDECREF(stale.axis);
    Py_XDECREF(stale.mesh);
  }
  return {session.part<Groups>().find(session, *group, true), name};
}

void SpmdAxes::releasePython() {
  for (const auto& [address, known] : std::exchange(known_, {})) {
    Py_DECREF(known.axis);
    Py_XDECREF(known.mesh);
  }
}

}  // namespace commtrace
