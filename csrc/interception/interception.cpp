#include "interception/interception.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>
#include <torch/version.h>

#include <unordered_set>

#include "collectives/symmetric.h"
#include "interception/intercepted_call.h"

namespace commtrace {
namespace {

// Every call passes this key, even in inference mode, and only once modes and subclasses have had their turn.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

// Null for a call that is not traced. Fake tensors come as meta ones.
std::shared_ptr<Session> sessionFor(c10::DispatchKeySet keys) {
  auto session = Session::current();
  const bool traced = session && !inSymmetricOperator() &&
                      (!keys.has_backend(c10::BackendComponent::MetaBit) || session->recordsMetaTensors());
  return traced ? std::move(session) : nullptr;
}

struct BoxedArguments {
  c10d::ProcessGroup* group() const { return op.groupOf(values); }
  Message read(int groupSize) const { return op.read(values, groupSize); }
  Arguments boxed() const { return values; }

  const Operator& op;
  Arguments values;
};

// Serves any operator.
class BoxedInterceptor final : public c10::OperatorKernel {
 public:
  explicit BoxedInterceptor(Operator op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto backend = [&] { handle.redispatchBoxed(keys & kBelow, stack); };
    const auto session = sessionFor(keys);
    if (!session) {
      return backend();
    }
    InterceptedCall intercepted(*session, op_);
    intercepted.pass(BoxedArguments{op_, torch::jit::last(*stack, op_.argumentCount)}, backend);
    c10d::Work* returned = op_.returnsWork ? objectOf<c10d::Work>(stack->back()) : nullptr;
    auto work = c10::intrusive_ptr<c10d::Work>::reclaim_copy(returned);
    intercepted.follow(work);
    if (work.get() != returned) {
      stack->back() = c10::IValue(std::move(work));
    }
  }

 private:
  const Operator op_;
};

class SymmetricInterceptor final : public c10::OperatorKernel {
 public:
  explicit SymmetricInterceptor(Operator op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto session = sessionFor(keys);
    if (!session) {
      return handle.redispatchBoxed(keys & kBelow, stack);
    }
    InterceptedCall intercepted(*session, op_);
    intercepted.pass(SymmetricArguments(op_, handle.schema(), torch::jit::last(*stack, op_.argumentCount)),
                     [&] {
                       inSymmetricOperator() = true;
                       const auto leave = c10::make_scope_exit([] { inSymmetricOperator() = false; });
                       handle.redispatchBoxed(keys & kBelow, stack);
                     });
    WorkPointer none;
    intercepted.follow(none);
  }

 private:
  const Operator op_;
};

using GroupArgument = const c10::intrusive_ptr<c10d::ProcessGroup>&;
using ReductionArgument = const c10::intrusive_ptr<c10d::ReduceOp>&;

// The outputs come first. An operator that works in place has no second list.
template <class... Parameters>
struct TypedArguments {
  c10d::ProcessGroup* group() const { return std::get<GroupArgument>(values).get(); }

  Message read(int) const {
    const c10d::ReduceOp* reduction = nullptr;
    if constexpr ((std::is_same_v<Parameters, ReductionArgument> || ...)) {
      reduction = std::get<ReductionArgument>(values).get();
    }
    constexpr size_t kInputs = (std::is_same_v<Parameters, at::TensorList> + ...) - 1;
    return op.read(std::get<kInputs>(values), std::get<0>(values), reduction, std::get<bool>(values));
  }

  COMMTRACE_RARE torch::jit::Stack boxed() const {
    return std::apply([](const auto&... value) { return torch::jit::Stack{c10::IValue(value)...}; }, values);
  }

  const Operator& op;
  std::tuple<Parameters...> values;
};

// Functional collectives, and so DTensor, call their operators unboxed. A boxed kernel would make torch box
// and unbox each call, traced or not, which costs a third as much as tracing it.
template <class Result, class... Parameters>
class TypedInterceptor {
 public:
  // False where this torch gives the operator another signature.
  static bool install(torch::Library& library, const c10::OperatorHandle& handle, const Operator& op) {
    try {
      handle_.emplace(handle.typed<Result(Parameters...)>());
    } catch (const c10::Error&) {
      return false;
    }
    op_ = new Operator(op);
    library.impl(op.name.c_str(), TORCH_FN(call));
    return true;
  }

 private:
  [[gnu::hot]] static Result call(c10::DispatchKeySet keys, Parameters... arguments) {
    const auto backend = [&] { return handle_->redispatch(keys & kBelow, arguments...); };
    const auto session = sessionFor(keys);
    if (!session) {
      return backend();
    }
    InterceptedCall intercepted(*session, *op_);
    Result result = intercepted.pass(TypedArguments<Parameters...>{*op_, {arguments...}}, backend);
    if constexpr (std::is_same_v<Result, WorkPointer>) {
      intercepted.follow(result);
    } else {
      intercepted.follow(std::get<WorkPointer>(result));
    }
    return result;
  }

  // No two of these operators share a signature.
  static inline std::optional<c10::TypedOperatorHandle<Result(Parameters...)>> handle_;
  static inline const Operator* op_ = nullptr;
};

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
template <class Result, class... Parameters>
using Typed = TypedInterceptor<Result, Parameters..., c10d::OptionalCollectiveConfig>;
#else
template <class Result, class... Parameters>
using Typed = TypedInterceptor<Result, Parameters...>;
#endif

bool installTyped(torch::Library& library, const c10::OperatorHandle& handle, const Operator& op) {
  using Tensors = at::TensorList;
  if (op.name == "c10d::allgather_into_tensor_coalesced_") {
    return Typed<WorkPointer, Tensors, Tensors, GroupArgument, bool>::install(library, handle, op);
  }
  if (op.name == "c10d::reduce_scatter_tensor_coalesced_") {
    return Typed<WorkPointer, Tensors, Tensors, GroupArgument, ReductionArgument, bool, int64_t>::install(
        library, handle, op);
  }
  if (op.name == "c10d::allreduce_") {
    return Typed<std::tuple<std::vector<at::Tensor>, WorkPointer>, Tensors, GroupArgument, ReductionArgument,
                 const std::optional<at::Tensor>&, bool, int64_t>::install(library, handle, op);
  }
  return false;
}

template <class Interceptor>
void installBoxed(torch::Library& library, const c10::OperatorHandle& handle, Operator op) {
  library.impl(c10::toString(handle.operator_name()).c_str(),
               torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>(std::move(op))));
}

}  // namespace

void interceptCollectives() {
  static auto& c10d = *new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
  static auto& symmetric = *new torch::Library(torch::Library::IMPL, "symm_mem", kKey, __FILE__, __LINE__);
  static auto& met = *new std::unordered_set<c10::OperatorName>;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const bool isSymmetric = name.getNamespace() == "symm_mem";
    const auto handle =
        isSymmetric || name.getNamespace() == "c10d" ? dispatcher.findSchema(name) : std::nullopt;
    if (!handle || !met.insert(name).second) {
      continue;
    }
    Operator op = isSymmetric ? symmetricOperator(handle->schema()) : Operator(handle->schema());
    if (op.communicates() && isSymmetric) {
      installBoxed<SymmetricInterceptor>(symmetric, *handle, std::move(op));
    } else if (op.communicates() && !installTyped(c10d, *handle, op)) {
      installBoxed<BoxedInterceptor>(c10d, *handle, std::move(op));
    }
  }
}

}  // namespace commtrace
