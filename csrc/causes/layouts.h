// What stays the same between calls of one redistribution: placements, mesh, dtype and operator.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "causes/spmd_axes.h"
#include "journal/definitions.h"
#include "python/describer.h"
#include "python/weak_map.h"

namespace commtrace {

struct Mesh {
  explicit Mesh(const std::unordered_map<Id, Id>& dimensionsByGroup)
      : dimensions(dimensionsByGroup.begin(), dimensionsByGroup.end()) {}

  // The name of the dimension that a group spans, or null. Both are ids of strings, and the null group
  // stands for any.
  Id dimensionOf(Id groupName) const {
    const auto found = std::ranges::find_if(
        dimensions, [&](const auto& entry) { return entry.first == groupName || entry.first == 0; });
    return found == dimensions.end() ? 0 : found->second;
  }

  c10::SmallVector<std::pair<Id, Id>, 4> dimensions;
};

struct Layout {
  Id id = 0;
  std::shared_ptr<Mesh> mesh;
  std::string src;
  std::string dst;
};

// Guarded by the GIL. It reads a few attributes to make its key, as hashing two DTensorSpecs costs more than
// all the rest of tracing a redistribution.
class Layouts {
 public:
  // `op` is null, and `argumentIndex` -1, for an explicit redistribution. Null if Python could not tell.
  std::shared_ptr<Layout> find(Describer& describer, py::handle src, py::handle dst, c10::ScalarType dtype,
                               py::handle op, int64_t argumentIndex);

  void releasePython();

  // For spmd_types' transitions, whose keys spmd_transition.cpp reads.
  WordsMap<4, std::shared_ptr<Layout>> transitions;
  SpmdAxes axes;

 private:
  // Reading an attribute of torch's placements goes through pybind11, so recent ones are known by address.
  struct KnownPlacement {
    PyObject* object = nullptr;  // owned
    uint64_t hash = 0;
  };

  // Each of these returns 0 for what it cannot read.
  uint64_t serialOf(py::handle mesh);
  uint64_t hashOfPlacements(Describer& describer, py::handle spec);
  COMMTRACE_RARE uint64_t learnMesh(py::handle mesh);
  COMMTRACE_APART uint64_t readPlacement(Describer& describer, py::handle placement, KnownPlacement& known);

  using Key = std::array<uint64_t, 4>;
  COMMTRACE_RARE std::shared_ptr<Layout> learn(Describer& describer, py::handle src, py::handle dst,
                                               c10::ScalarType dtype, py::handle op, int64_t argumentIndex,
                                               const Key* key);

  WordsMap<4, std::shared_ptr<Layout>> layouts_;
  WeakMap<uint32_t> meshes_;
  uint32_t meshesSeen_ = 0;
  // Its instances are all alike.
  PyTypeObject* replicate_ = nullptr;
  std::array<KnownPlacement, 251> placements_;
  // The describer keeps both the types and the names alive.
  std::unordered_map<PyTypeObject*, std::vector<PyObject*>> textAttributes_;
};

}  // namespace commtrace
