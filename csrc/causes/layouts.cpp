#include "causes/layouts.h"

#include <torch/csrc/DynamicTypes.h>

namespace commtrace {

uint64_t Layouts::serialOf(py::handle mesh) {
  const uint32_t* serial = meshes_.find(mesh.ptr());
  return serial ? *serial : learnMesh(mesh);
}

uint64_t Layouts::learnMesh(py::handle mesh) {
  PyObject* weak = mesh ? weakReferenceOrNull(mesh.ptr()) : nullptr;
  return weak ? meshes_.insert(mesh.ptr(), weak, ++meshesSeen_) : 0;
}

uint64_t Layouts::readPlacement(Describer& describer, py::handle placement, KnownPlacement& known) {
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
      return 0;
    }
    textAttributes_.emplace(type, *names);
  }
  const SignalsHeld held;  // a hash may run Python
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
  if (kind == "Replicate" && textAttributes_[type].empty()) {
    replicate_ = type;
  } else if (kind == "Shard" || kind == "Partial") {
    known.hash = hash;
    Py_XSETREF(known.object, placement.inc_ref().ptr());
  }
  return hash;
}

uint64_t Layouts::hashOfPlacements(Describer& describer, py::handle spec) {
  const py::object placements = attributeOrNull(spec, kAttribute.placements);
  if (!placements || !PyTuple_Check(placements.ptr())) [[unlikely]] {
    return 0;
  }
  uint64_t hash = 1;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(placements.ptr()); ++index) {
    PyObject* placement = PyTuple_GET_ITEM(placements.ptr(), index);
    uint64_t word = reinterpret_cast<uintptr_t>(Py_TYPE(placement));
    if (Py_TYPE(placement) != replicate_) {
      KnownPlacement& known = placements_[reinterpret_cast<uintptr_t>(placement) % placements_.size()];
      word = known.hash;
      if (known.object != placement && (word = readPlacement(describer, placement, known)) == 0)
          [[unlikely]] {
        return 0;
      }
    }
    hash = mixHash(hash, word);
  }
  return hash;
}

std::shared_ptr<Layout> Layouts::find(Describer& describer, py::handle src, py::handle dst,
                                      c10::ScalarType dtype, py::handle op, int64_t argumentIndex) {
  const uint64_t mesh = serialOf(attributeOrNull(src, kAttribute.mesh));
  const Key key{hashOfPlacements(describer, src), hashOfPlacements(describer, dst),
                reinterpret_cast<uintptr_t>(op.ptr()),
                wordOf(mesh, static_cast<uint32_t>(argumentIndex) << 8 | static_cast<uint8_t>(dtype))};
  if (const auto* known = valueOf(layouts_, key)) {
    return *known;
  }
  const bool keyed = mesh != 0 && key[0] != 0 && key[1] != 0;
  return learn(describer, src, dst, dtype, op, argumentIndex, keyed ? &key : nullptr);
}

std::shared_ptr<Layout> Layouts::learn(Describer& describer, py::handle src, py::handle dst,
                                       c10::ScalarType dtype, py::handle op, int64_t argumentIndex,
                                       const Key* key) {
  const auto layout = describer.ask([&](py::handle python) {
    const py::handle type(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
    return python.attr("layout")(src, dst, type, op ? op : py::handle(Py_None), argumentIndex)
        .cast<std::shared_ptr<Layout>>();
  });
  if (key && layout) {
    // A job that slices its mesh anew each step would fill this for ever.
    if (layouts_.size() >= 4096) {
      layouts_.clear();
    }
    layouts_.emplace(*key, *layout);
  }
  return layout.value_or(nullptr);
}

void Layouts::releasePython() {
  meshes_.clear();
  axes.releasePython();
  for (KnownPlacement& known : placements_) {
    Py_CLEAR(known.object);
  }
}

}  // namespace commtrace
