#include "collectives/interception.h"

#include <torch/library.h>

#include "collectives/device_completion.h"
#include "collectives/host_completion.h"
#include "collectives/profiler_tag.h"
#include "session.h"

namespace commtrace {
namespace {

// Every call passes this key, even in inference mode, and only once modes and subclasses have had their turn.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

class Interceptor final : public c10::OperatorKernel {
 public:
  explicit Interceptor(Operator op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto session = Session::current();
    // Fake tensors come as meta ones.
    if (!session || keys.has_backend(c10::BackendComponent::MetaBit)) {
      handle.redispatchBoxed(keys & kBelow, stack);
    } else {
      trace(*session, *stack, [&] { handle.redispatchBoxed(keys & kBelow, stack); });
    }
  }

 private:
  void trace(Session& session, torch::jit::Stack& stack, c10::function_ref<void()> backend) const {
    std::shared_ptr<Call> call;
    std::optional<RedistributionSpan> compiledSpan;
    std::optional<detail::ProfilerScope> profiler;
    std::optional<DeviceLaunch> launch;
    session.guard([&] {
      const Arguments arguments = torch::jit::last(stack, op_.argumentCount);
      c10d::ProcessGroup* processGroup = op_.groupOf(arguments);
      if (processGroup == nullptr) {
        return;
      }
      const CallStack frames(session);
      auto group = session.groups.find(session, *processGroup, frames.runsPython());
      Message message = op_.read(arguments, group->size);
      message.isAsync &= !(message.isP2P() && frames.info().blockingP2P);
      call = std::make_shared<Call>(session, frames, message, std::move(group), processGroup, std::nullopt);
      if (const Layout* layout = call->compiledLayout()) {
        compiledSpan.emplace(*layout);
      }
      tagForProfiler(profiler, op_, arguments, message, *call);
      if (call->site().runsOnDevice) {
        launch.emplace(session, message, *call);
      }
    });
    try {
      backend();
    } catch (const std::exception&) {
      if (call) {
        // An operator that returns no Work does its communicating in the call.
        call->threw(messageOf(std::current_exception()), /*tookPart=*/!op_.returnsWork);
      }
      throw;
    }
    if (call) {
      session.guard([&] { follow(session, stack, call, launch); });
    }
  }

  void follow(Session& session, torch::jit::Stack& stack, const std::shared_ptr<Call>& call,
              std::optional<DeviceLaunch>& launch) const {
    c10d::Work* returned = op_.returnsWork ? objectOf<c10d::Work>(stack.back()) : nullptr;
    auto work = c10::intrusive_ptr<c10d::Work>::reclaim_copy(returned);
    const bool fromAnySource = op_.op == Op::Recv && op_.peer < 0;
    work = launch ? launch->follow(call, std::move(work))
                  : followOnHost(session, call, fromAnySource, std::move(work));
    if (work.get() != returned) {
      stack.back() = c10::IValue(std::move(work));
    }
  }

  const Operator op_;
};

void registerKernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto handle = name.getNamespace() == "c10d" ? dispatcher.findSchema(name) : std::nullopt;
    if (!handle) {
      continue;
    }
    if (Operator op(handle->schema()); op.communicates()) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Interceptor>(std::move(op))));
    }
  }
}

}  // namespace

void interceptCollectives() { [[maybe_unused]] static const bool once = (registerKernels(), true); }

}  // namespace commtrace
