#include "causes/traced_redistribution.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "causes/cause_tables.h"
#include "session/session.h"

namespace commtrace {
namespace {

// Each of a DTensor and its local tensor misses in-place changes made through the other.
int64_t versionOf(py::handle dtensor, const at::Tensor& local) {
  const auto& counter = local.unsafeGetTensorImpl()->version_counter();
  if (!counter.enabled()) [[unlikely]] {
    return -1;
  }
  const auto* outer = isTensor(dtensor)
                          ? &THPVariable_Unpack(dtensor.ptr()).unsafeGetTensorImpl()->version_counter()
                          : nullptr;
  return int64_t{counter.current_version()} + (outer && outer->enabled() ? outer->current_version() : 0);
}

}  // namespace

bool isOnlyTraced(const at::Tensor& tensor) {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  if (TorchDispatchModeTLS::any_modes_set()) [[unlikely]] {
    if (TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE) ||
        TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL)) {
      return true;
    }
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.has_symbolic_sizes_strides() ||
         (impl.unsafe_storage() && impl.unsafe_storage().device_type() == c10::kMeta);
}

py::object dataOf(py::handle object) {
  const bool wraps =
      isTensor(object) && THPVariable_Unpack(object.ptr()).key_set().has(c10::DispatchKey::Python);
  py::object inner = wraps ? attributeOrNull(object, kAttribute.elem) : py::object();
  return isTensor(inner) ? std::move(inner) : py::reinterpret_borrow<py::object>(object);
}

TracedRedistribution::~TracedRedistribution() {
  // As for EnclosingStack, the outer one may be over already.
  running_ = running_ == (row_ ? &*row_ : outer_) ? outer_ : nullptr;
  // Python ends a daemon thread by unwinding it without the GIL.
  if (input_ && !PyGILState_Check()) [[unlikely]] {
    input_.release();
  }
}

void TracedRedistribution::begin(const CallStack& stack, std::shared_ptr<Layout> layout,
                                 std::optional<c10::IntArrayRef> shape, RedistributionInput&& given) {
  enclosing_.set(stack);
  const auto refinement = refine(session_, stack);
  input_ = std::move(given.data);
  format::Redistribution record{};
  record.inputVersion = versionOf(given.dtensor, input());
  span_ = RedistributionSpan(*layout);
  {
    const Lock lock;
    const Cause cause = findCause(lock, session_, stack, refinement.get(), given.madeNode);
    record.inputId = session_.part<CauseTables>().tensorIds.of(lock, input());
    running_ = &row_.emplace(lock, session_, cause, std::move(layout), shape, record);
  }
  for (const auto& [recording, slot] : row_->rows()) {
    if (recording->observed) [[unlikely]] {
      session_.describer.tell("redistribution_started", recording,
                              slot.id + recording->replayedRedistributions, row_->layout().src,
                              row_->layout().dst, given.argumentIndex);
    }
  }
}

void TracedRedistribution::end(PyObject* result) {
  if (!row_) [[unlikely]] {
    return;
  }
  std::optional<py::error_scope> keepsTheException;
  if (result == nullptr) [[unlikely]] {
    keepsTheException.emplace();
  }
  const py::object output = dataOf(result);
  const uint32_t digest = row_->communicated ? digestOf(input()) : 0;
  input_ = py::object();
  {
    const Lock lock;
    row_->end(lock, result == nullptr,
              isTensor(output)
                  ? session_.part<CauseTables>().tensorIds.of(lock, THPVariable_Unpack(output.ptr()))
                  : -1,
              digest);
  }
  for (const auto& row : row_->rows()) {
    if (row.recording->observed) [[unlikely]] {
      session_.describer.tell("redistribution_ended", row.recording, result == nullptr);
    }
  }
}

}  // namespace commtrace
