#include "causes/layouts.h"

#include <torch/csrc/DynamicTypes.h>

namespace commtrace {

bool Layouts::appendMesh(Key& key, py::handle spec) {
  static PyObject* const kMesh = attributeName("mesh");
  const py::object mesh = attributeOrNull(spec, kMesh);
  const int64_t* serial = mesh ? meshes_.find(mesh.ptr()) : nullptr;
  if (serial == nullptr) {
    PyObject* weak = mesh ? PyWeakref_NewRef(mesh.ptr(), nullptr) : nullptr;
    if (weak == nullptr) {
      PyErr_Clear();
      return false;
    }
    serial = &meshes_.insert(mesh.ptr(), weak, ++meshesSeen_);
  }
  key.push_back(*serial);
  return true;
}

std::optional<int64_t> Layouts::hashOf(Describer& describer, py::handle placement) {
  KnownPlacement& known = placements_[reinterpret_cast<uintptr_t>(placement.ptr()) % placements_.size()];
  if (known.object == placement.ptr()) {
    return known.hash;
  }
  PyTypeObject* type = Py_TYPE(placement.ptr());
  if (!textAttributes_.contains(type)) {
    const auto names = describer.ask([&](py::handle python) {
      std::vector<PyObject*> found;
      for (const py::handle name : python.attr("text_attributes")(placement)) {
        found.push_back(name.ptr());
      }
      return found;
    });
    if (!names) {
      return std::nullopt;
    }
    textAttributes_.emplace(type, *names);
  }
  uint64_t hash = reinterpret_cast<uintptr_t>(type);
  for (PyObject* name : textAttributes_[type]) {
    const py::object value = attributeOrNull(placement, name);
    // hash(-1) equals hash(-2), and both are dimensions.
    const int64_t word = !value                      ? 0
                         : PyLong_Check(value.ptr()) ? PyLong_AsLongLong(value.ptr())
                                                     : PyObject_Hash(value.ptr());
    hash = mixHash(mixHash(hash, 1), word);
    PyErr_Clear();
  }
  // Others may change, or hold a tensor, as an embedding's mask does.
  const std::string_view kind = type->tp_name;
  if (kind == "Shard" || kind == "Replicate" || kind == "Partial") {
    known.hash = hash;
    Py_XSETREF(known.object, placement.inc_ref().ptr());
  }
  return hash;
}

bool Layouts::appendPlacements(Describer& describer, Key& key, py::handle spec) {
  static PyObject* const kPlacements = attributeName("placements");
  const py::object placements = attributeOrNull(spec, kPlacements);
  if (!placements || !PyTuple_Check(placements.ptr())) {
    return false;
  }
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(placements.ptr()); ++index) {
    const auto hash = hashOf(describer, PyTuple_GET_ITEM(placements.ptr(), index));
    if (!hash) {
      return false;
    }
    key.push_back(*hash);
  }
  return true;
}

std::shared_ptr<Layout> Layouts::find(Describer& describer, py::handle src, py::handle dst,
                                      c10::ScalarType dtype, py::handle op, int64_t argumentIndex) {
  Key key{static_cast<int64_t>(dtype), reinterpret_cast<intptr_t>(op.ptr()), argumentIndex};
  const bool keyed =
      appendMesh(key, src) && appendPlacements(describer, key, src) && appendPlacements(describer, key, dst);
  if (const auto found = layouts_.find(bytesOf(key)); keyed && found != layouts_.end()) {
    return found->second;
  }
  const auto layout = describer.ask([&](py::handle python) {
    const py::handle type(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
    return python.attr("layout")(src, dst, type, op ? op : py::handle(Py_None), argumentIndex)
        .cast<std::shared_ptr<Layout>>();
  });
  if (keyed && layout) {
    // A job that slices its mesh anew each step would fill this for ever.
    if (layouts_.size() >= 4096) {
      layouts_.clear();
    }
    layouts_.emplace(bytesOf(key), *layout);
  }
  return layout.value_or(nullptr);
}

void Layouts::releasePython() {
  meshes_.clear();
  for (KnownPlacement& known : placements_) {
    Py_CLEAR(known.object);
  }
}

}  // namespace commtrace
