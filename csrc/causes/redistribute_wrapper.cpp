#include "causes/redistribute_wrapper.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include "causes/redistribution.h"
#include "session.h"

namespace commtrace {
namespace {

bool isTensor(py::handle object) {
  return object && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// The compiler redistributes fake tensors while it traces, and nothing moves.
bool isOnlyTraced(const at::Tensor& tensor) {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  return TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE) ||
         TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL) ||
         tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
         (tensor.has_storage() && tensor.storage().device_type() == c10::kMeta);
}

// The result of an asynchronous collective wraps the tensor that will hold the data.
// Python objects are passed around, because copying a tensor calls into Python to count the reference.
py::object dataOf(py::handle object) {
  static PyObject* const kInner = attributeName("elem");
  const bool wraps =
      isTensor(object) && THPVariable_Unpack(object.ptr()).key_set().has(c10::DispatchKey::Python);
  py::object inner = wraps ? attributeOrNull(object, kInner) : py::object();
  return isTensor(inner) ? std::move(inner) : py::reinterpret_borrow<py::object>(object);
}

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

bool anyRequiresGrad(PyObject* sequence) {
  PyObject** items = PySequence_Fast_ITEMS(sequence);
  return std::any_of(items, items + PySequence_Fast_GET_SIZE(sequence), [](PyObject* item) {
    return PyList_Check(item) ? anyRequiresGrad(item)
                              : isTensor(item) && THPVariable_Unpack(item).requires_grad();
  });
}

// Each of a DTensor and its local tensor misses in-place changes made through the other.
int64_t versionOf(py::handle dtensor, const at::Tensor& local) {
  const auto& counter = local.unsafeGetTensorImpl()->version_counter();
  if (!counter.enabled()) {
    return -1;
  }
  const auto* outer = isTensor(dtensor)
                          ? &THPVariable_Unpack(dtensor.ptr()).unsafeGetTensorImpl()->version_counter()
                          : nullptr;
  return int64_t{counter.current_version()} + (outer && outer->enabled() ? outer->current_version() : 0);
}

bool readShape(py::handle spec, c10::SmallVector<int64_t, 8>& shape) {
  static PyObject* const kMeta = attributeName("tensor_meta");
  static PyObject* const kShape = attributeName("shape");
  const py::object sizes = attributeOrNull(attributeOrNull(spec, kMeta), kShape);
  if (!sizes || !PyTuple_Check(sizes.ptr())) {
    return false;
  }
  for (const py::handle size : py::reinterpret_borrow<py::tuple>(sizes)) {
    if (!PyLong_Check(size.ptr())) {
      return false;
    }
    shape.push_back(PyLong_AsLongLong(size.ptr()));
  }
  return true;
}

// What the callers' frames know of a redistribution and its own arguments do not.
struct Request {
  Request(const CallStack& stack, py::handle local) {
    static PyObject* const kOp = attributeName("op");
    static PyObject* const kLocal = attributeName("_local_tensor");
    const StackInfo& info = stack.info();
    PyObject* index = stack.local(info.argumentIndex);
    if (index == nullptr || !PyLong_Check(index)) {
      // Before any cast to the dtype of the collective.
      dtensor = stack.local(info.tensor);
      const py::object own = attributeOrNull(dtensor, kLocal);
      input = dataOf(isTensor(own) ? py::handle(own) : local);
      return;
    }
    input = dataOf(local);
    argumentIndex = PyLong_AsLongLong(index);
    op = attributeOrNull(stack.local(info.operatorSchema), kOp);
    PyObject* arguments = stack.local(info.arguments);
    if (arguments == nullptr || !PyTuple_Check(arguments)) {
      return;
    }
    madeNode = c10::GradMode::is_enabled() && anyRequiresGrad(arguments);
    // Lists of numbers are flattened only for operators that also take a list of tensors.
    const bool inRange = argumentIndex < PyTuple_GET_SIZE(arguments);
    for (const py::handle candidate :
         {flatArgument(arguments, argumentIndex),
          py::handle(inRange ? PyTuple_GET_ITEM(arguments, argumentIndex) : nullptr)}) {
      if (!dtensor && isTensor(candidate) && attributeOrNull(candidate, kLocal).is(local)) {
        dtensor = candidate;
      }
    }
  }

  py::handle dtensor;
  py::object input;
  py::object op;
  int64_t argumentIndex = -1;
  bool madeNode = false;
};

class TracedRedistribute {
 public:
  explicit TracedRedistribute(Session& session) : session_(session), outer_(Redistribution::running()) {}
  TracedRedistribute(const TracedRedistribute&) = delete;
  ~TracedRedistribute() {
    Redistribution::running() = outer_;
    // Python ends a daemon thread by unwinding it without the GIL.
    if (input_ && !PyGILState_Check()) {
      input_.release();
    }
  }

  // Not inlined, so that the frames which it reads do not stay on the stack during the redistribution.
  [[gnu::noinline]] void begin(py::handle local, py::handle src, py::handle dst) {
    const CallStack stack(session_);
    Request request(stack, local);
    auto layout =
        session_.layouts.find(session_.describer, src, dst, THPVariable_Unpack(local.ptr()).scalar_type(),
                              request.op, request.argumentIndex);
    if (!layout) {
      return;
    }
    c10::SmallVector<int64_t, 8> sizes;
    const auto shape = readShape(src, sizes) ? std::optional<c10::IntArrayRef>(sizes) : std::nullopt;
    const auto refinement = refine(session_, stack);
    input_ = std::move(request.input);
    format::Redistribution record{};
    record.inputVersion = versionOf(request.dtensor, input());
    span_.emplace(*layout);
    {
      const Lock lock;
      const Cause cause = findCause(lock, session_, stack, refinement.get());
      if (request.madeNode) {
        session_.timelines.claimLastNode(lock, cause.origin);
      }
      record.inputId = session_.tensorIds.of(lock, input());
      Redistribution::running() = &row_.emplace(lock, session_, cause, std::move(layout), shape, record);
    }
    for (const auto& [recording, slot] : row_->rows()) {
      if (recording->observed) {
        session_.describer.tell("redistribution_started", recording, slot.id, row_->layout().src,
                                row_->layout().dst, request.argumentIndex);
      }
    }
  }

  // `result` is null if it raised.
  void end(PyObject* result) {
    if (!row_) {
      return;
    }
    const py::error_scope keepsTheException;
    const py::object output = dataOf(result);
    const uint32_t digest = row_->communicated ? digestOf(input()) : 0;
    input_ = py::object();
    {
      const Lock lock;
      row_->end(lock, result == nullptr,
                isTensor(output) ? session_.tensorIds.of(lock, THPVariable_Unpack(output.ptr())) : -1,
                digest);
    }
    for (const auto& row : row_->rows()) {
      if (row.recording->observed) {
        session_.describer.tell("redistribution_ended", row.recording, result == nullptr);
      }
    }
  }

 private:
  const at::Tensor& input() const { return THPVariable_Unpack(input_.ptr()); }

  Session& session_;
  Redistribution* outer_;
  py::object input_;
  std::optional<RedistributionSpan> span_;
  std::optional<Redistribution> row_;
};

// One of the first three parameters, whether it came by position or by name.
PyObject* parameterOf(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords, int position) {
  constexpr const char* kNames[] = {"local_tensor", "current_spec", "target_spec"};
  if (position < count) {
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
PyObject* redistributeOnlyTraced(Session& session, const std::array<py::handle, 3>& parameters,
                                 c10::function_ref<PyObject*()> redistribute) {
  const auto& [local, src, dst] = parameters;
  session.describer.tell("fake_redistribution_started", local, src, dst);
  auto result = py::reinterpret_steal<py::object>(redistribute());
  const py::error_scope keepsTheException;
  session.describer.tell("fake_redistribution_ended", !result);
  return result.release().ptr();
}

PyObject* redistributeTraced(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                             PyObject* keywords) {
  const auto redistribute = [&] { return PyObject_Vectorcall(original, arguments, count, keywords); };
  const auto session = Session::current();
  const py::handle local = parameterOf(arguments, count, keywords, 0);
  const py::handle src = parameterOf(arguments, count, keywords, 1);
  const py::handle dst = parameterOf(arguments, count, keywords, 2);
  if (!session || !isTensor(local) || !src || !dst) {
    return redistribute();
  }
  try {
    if (isOnlyTraced(THPVariable_Unpack(local.ptr()))) {
      return redistributeOnlyTraced(*session, {local, src, dst}, redistribute);
    }
    TracedRedistribute traced(*session);
    session->guard([&] { traced.begin(local, src, dst); });
    auto result = py::reinterpret_steal<py::object>(redistribute());
    session->guard([&] { traced.end(result.ptr()); });
    return result.release().ptr();
  } catch (py::error_already_set& interrupt) {
    interrupt.restore();
    return nullptr;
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
