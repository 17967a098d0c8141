#include "causes/spmd_transition.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>

#include "causes/cause_tables.h"
#include "causes/traced_redistribution.h"
#include "session/session.h"

namespace commtrace {
namespace {

// Borrowed, and null where the call has none.
struct TransitionArguments {
  TransitionArguments(PyObject* function, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords)
      : x(count > 0 ? arguments[0] : nullptr), axis(count > 1 ? arguments[1] : nullptr) {
    for (Py_ssize_t index = 0; keywords != nullptr && index < PyTuple_GET_SIZE(keywords); ++index) {
      if (PyObject* value = arguments[count + index]; value != Py_None) {
        take(PyTuple_GET_ITEM(keywords, index), value);
      }
    }
    if (PyObject* defaults = PyFunction_GET_KW_DEFAULTS(function)) {
      src = src ? src : PyDict_GetItemString(defaults, "src");
      dst = dst ? dst : PyDict_GetItemString(defaults, "dst");
    }
  }

  void take(PyObject* keyword, PyObject* value) {
    const std::pair<const char*, PyObject**> parameters[] = {{"src", &src},
                                                             {"dst", &dst},
                                                             {"op_dtype", &dtype},
                                                             {"x", &x},
                                                             {"axis", &axis},
                                                             {"split_sizes", &shardSizes},
                                                             {"input_split_sizes", &exchangeSizes},
                                                             {"output_split_sizes", &exchangeSizes}};
    for (const auto& [name, parameter] : parameters) {
      if (PyUnicode_CompareWithASCIIString(keyword, name) == 0) {
        *parameter = value;
        return;
      }
    }
  }

  PyObject* x;
  PyObject* axis;
  PyObject* src = nullptr;
  PyObject* dst = nullptr;
  PyObject* dtype = nullptr;          // what it casts `x` to first
  PyObject* shardSizes = nullptr;     // of an uneven gather or scatter
  PyObject* exchangeSizes = nullptr;  // of an uneven all-to-all
};

struct SpmdType {
  // Nothing for what spmd_types is about to refuse.
  static std::optional<SpmdType> read(PyObject* type, int64_t dimensions) {
    const std::string_view kind = Py_TYPE(type)->tp_name;
    if (kind == "PerMeshAxisLocalSpmdType") {
      return SpmdType{reinterpret_cast<uintptr_t>(type), -1};
    }
    const py::object dim = kind == "Shard" ? attributeOrNull(type, kAttribute.dim) : py::object();
    int overflow = 0;
    const int64_t given =
        dim && PyLong_Check(dim.ptr()) ? PyLong_AsLongAndOverflow(dim.ptr(), &overflow) : dimensions;
    if (overflow != 0 || given < -dimensions || given >= dimensions) [[unlikely]] {
      return std::nullopt;
    }
    const int64_t sharded = given < 0 ? given + dimensions : given;
    return SpmdType{static_cast<uint64_t>(sharded), sharded};
  }

  uint64_t key;  // R, I, V and P are members of an enum, which keep their addresses
  int64_t shardedDim;
};

COMMTRACE_RARE std::shared_ptr<Layout> learnTransition(Session& session, const TransitionArguments& call,
                                                       int64_t dimensions, c10::ScalarType dtype,
                                                       const std::array<uint64_t, 4>& key) {
  const auto layout = session.describer.ask([&](py::handle describer) {
    const py::handle type(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
    return describer
        .attr("spmd_layout")(py::handle(call.axis), py::handle(call.src), py::handle(call.dst), dimensions,
                             type)
        .cast<std::shared_ptr<Layout>>();
  });
  return session.part<CauseTables>().layouts.transitions[key] = layout.value_or(nullptr);
}

// Turns a shard's size into that of the whole tensor, as a DTensor's shape has it. False if no rank knows
// that.
bool unshardSize(const TransitionArguments& call, int groupSize, int64_t& size) {
  if (call.shardSizes == nullptr) [[likely]] {
    size *= groupSize;
    return call.exchangeSizes == nullptr;
  }
  if (!PyList_Check(call.shardSizes) && !PyTuple_Check(call.shardSizes)) {
    return false;
  }
  size = 0;
  for (PyObject* part :
       std::span(PySequence_Fast_ITEMS(call.shardSizes), PySequence_Fast_GET_SIZE(call.shardSizes))) {
    int overflow = 0;
    const int64_t own = PyLong_Check(part) ? PyLong_AsLongAndOverflow(part, &overflow) : -1;
    if (own < 0 || __builtin_add_overflow(size, own, &size)) {
      return false;
    }
  }
  return true;
}

void beginTransition(Session& session, TracedRedistribution& traced, const TransitionArguments& call) {
  const at::Tensor& tensor = THPVariable_Unpack(call.x);
  // Past any override of a subclass, which would run Python.
  const c10::IntArrayRef own = tensor.unsafeGetTensorImpl()->sizes_default();
  c10::SmallVector<int64_t, 8> sizes(own.begin(), own.end());
  const auto src = SpmdType::read(call.src, std::ssize(sizes)),
             dst = SpmdType::read(call.dst, std::ssize(sizes));
  const SpmdAxis axis =
      src && dst ? session.part<CauseTables>().layouts.axes.find(session, call.axis) : SpmdAxis();
  if (!axis.group) [[unlikely]] {
    return;
  }
  const c10::ScalarType dtype = call.dtype && THPDtype_Check(call.dtype)
                                    ? reinterpret_cast<THPDtype*>(call.dtype)->scalar_type
                                    : tensor.scalar_type();
  const std::array<uint64_t, 4> key{src->key, dst->key, wordOf(axis.group->id, axis.name),
                                    static_cast<uint64_t>(dtype)};
  const auto* known = valueOf(session.part<CauseTables>().layouts.transitions, key);
  auto layout = known ? *known : learnTransition(session, call, std::ssize(sizes), dtype, key);
  if (!layout) [[unlikely]] {
    return;
  }
  const bool hasShape = !tensor.is_nested() &&
                        (src->shardedDim < 0 || unshardSize(call, axis.group->size, sizes[src->shardedDim]));
  traced.begin(CallStack(session), std::move(layout),
               hasShape ? std::optional<c10::IntArrayRef>(sizes) : std::nullopt,
               {.data = dataOf(call.x), .dtensor = {}});
}

}  // namespace

PyObject* callSpmdTransition(vectorcallfunc plain, PyObject* function, PyObject* const* arguments,
                             size_t count, PyObject* keywords) {
  // These functions call each other, and a torch function mode calls each anew. The outermost is the request.
  const auto session = Redistribution::running() ? nullptr : Session::currentUnderGil();
  if (!session) {
    return plain(function, arguments, count, keywords);
  }
  const TransitionArguments call(function, arguments, PyVectorcall_NARGS(count), keywords);
  if (!isTensor(call.x) || !call.axis || !call.src || !call.dst) [[unlikely]] {
    return plain(function, arguments, count, keywords);
  }
  try {
    if (isOnlyTraced(THPVariable_Unpack(call.x)) && !session->recordsMetaTensors()) [[unlikely]] {
      return plain(function, arguments, count, keywords);
    }
    TracedRedistribution traced(*session);
    session->guard([&] { beginTransition(*session, traced, call); });
    auto result = py::reinterpret_steal<py::object>(plain(function, arguments, count, keywords));
    session->guard([&] { traced.end(result.ptr()); });
    return result.release().ptr();
  } catch (py::error_already_set& interrupt) {
    return raiseInPython(interrupt);
  }
}

}  // namespace commtrace
