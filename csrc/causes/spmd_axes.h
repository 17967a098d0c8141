// The group and the name of each mesh axis that spmd_types' transitions are given.
#pragma once

#include <memory>

#include "base/maps.h"
#include "groups/groups.h"
#include "python/describer.h"

namespace commtrace {

struct SpmdAxis {
  std::shared_ptr<const Group> group;  // null for what spmd_types is about to refuse
  Id name = 0;
};

// Guarded by the GIL. Python is asked once for each axis and current mesh.
class SpmdAxes {
 public:
  // `axis` is a process group, or a name or MeshAxis of the current mesh.
  SpmdAxis find(Session& session, py::handle axis);

  void releasePython();

 private:
  // Plain pointers, because a backend's thread may be the one to destroy the session.
  struct Known {
    PyObject* axis = nullptr;  // owned; for a group, which must not be kept alive, a weak reference to it
    PyObject* mesh = nullptr;  // owned; what currentMesh() was
    bool isGroup = false;
    c10d::ProcessGroup* group = nullptr;
    Id name = 0;
  };

  py::object currentMesh() const;
  COMMTRACE_RARE SpmdAxis learn(Session& session, py::handle axis);

  FlatMap<const void*, Known> known_;
  py::handle threadState_;  // spmd_types' own, which lasts as long as its module
};

}  // namespace commtrace
