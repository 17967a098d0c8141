// What stays the same between calls of one redistribution: placements, mesh, dtype and operator.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "journal/definitions.h"
#include "python/describer.h"
#include "python/weak_map.h"

namespace commtrace {

struct Mesh {
  // The name of the dimension that a group spans, or null. Both are ids of strings.
  Id dimensionOf(Id groupName) const {
    const auto found = dimensions.find(groupName);
    return found == dimensions.end() ? 0 : found->second;
  }

  std::unordered_map<Id, Id> dimensions;
};

struct Layout {
  Id id = 0;
  std::string src;
  std::string dst;
  std::shared_ptr<Mesh> mesh;
};

// Guarded by the GIL. It reads a few attributes to make its key, as hashing two DTensorSpecs costs more than
// all the rest of tracing a redistribution.
class Layouts {
 public:
  // `op` is null, and `argumentIndex` -1, for an explicit redistribution. Null if Python could not tell.
  std::shared_ptr<Layout> find(Describer& describer, py::handle src, py::handle dst, c10::ScalarType dtype,
                               py::handle op, int64_t argumentIndex);

  void releasePython();

 private:
  using Key = c10::SmallVector<int64_t, 24>;

  // Reading an attribute of torch's placements goes through pybind11, so recent ones are known by address.
  struct KnownPlacement {
    PyObject* object = nullptr;  // owned
    int64_t hash = 0;
  };

  std::optional<int64_t> hashOf(Describer& describer, py::handle placement);
  bool appendMesh(Key& key, py::handle spec);
  bool appendPlacements(Describer& describer, Key& key, py::handle spec);

  BytesMap<std::shared_ptr<Layout>> layouts_;
  std::array<KnownPlacement, 251> placements_;
  WeakMap<int64_t> meshes_;
  int64_t meshesSeen_ = 0;
  // The describer keeps both the types and the names alive.
  std::unordered_map<PyTypeObject*, std::vector<PyObject*>> textAttributes_;
};

}  // namespace commtrace
