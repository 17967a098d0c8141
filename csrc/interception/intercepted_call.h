// What the tracer's kernel does around one call, whether its arguments came boxed or typed.
#pragma once

#include "completion/device_completion.h"
#include "completion/host_completion.h"
#include "groups/groups.h"
#include "interception/profiler_tag.h"
#include "session/session.h"

namespace commtrace {

class InterceptedCall {
 public:
  InterceptedCall(Session& session, const Operator& op) : session_(session), op_(op) {}

  // Records the call, and returns what `backend` does. `arguments` has group(), read(groupSize) and boxed().
  template <class Source, class Backend>
  auto pass(const Source& arguments, Backend&& backend) {
    session_.guard([&] { begin(arguments); });
    try {
      return backend();
    } catch (const std::exception&) {
      threw();
      throw;
    }
  }

  // Replaces the backend's Work, which may be null, with the one to hand to the caller.
  COMMTRACE_HOT void follow(c10::intrusive_ptr<c10d::Work>& work) {
    if (call_) [[likely]] {
      const bool fromAnySource = op_.op == Op::Recv && op_.peer < 0;
      session_.guard([&] {
        work =
            onDevice_ ? onDevice_->follow(call_, work) : followOnHost(session_, call_, fromAnySource, work);
      });
    }
  }

 private:
  template <class Source>
  COMMTRACE_HOT void begin(const Source& arguments) {
    c10d::ProcessGroup* processGroup = arguments.group();
    if (processGroup == nullptr && !op_.isSymmetric) [[unlikely]] {
      return;
    }
    const CallStack frames(session_);
    auto group = processGroup ? session_.part<Groups>().find(session_, *processGroup, frames.runsPython())
                              : session_.part<Groups>().foreign(session_, "symm_mem", "symmetric memory");
    Message message = arguments.read(group->size);
    message.isAsync &= !(message.isP2P() && frames.info().blockingP2P);
    const bool isOneSided = message.isSymmetric && message.op == Op::Custom;
    call_ = std::make_shared<Call>(session_, frames, message, std::move(group), processGroup,
                                   isOneSided ? std::optional<int64_t>(-1) : std::nullopt);
    if (const Layout* layout = call_->compiledLayout()) [[unlikely]] {
      compiledSpan_ = RedistributionSpan(*layout);
    }
    if (needsProfilerTag(*call_)) {
      profiler_ = tagForProfiler(op_, arguments.boxed(), message, *call_);
    }
    if (call_->site().runsOnDevice) {
      onDevice_.emplace(session_, message, call_);
    }
  }

  COMMTRACE_RARE void threw() {
    if (call_) {
      // An operator that returns no Work does its communicating in the call.
      const bool tookPart = !op_.returnsWork;
      const std::string error = messageOf(std::current_exception());
      onDevice_ ? onDevice_->threw(call_, error, tookPart) : call_->threw(error, tookPart);
    }
  }

  Session& session_;
  const Operator& op_;
  std::shared_ptr<Call> call_;
  RedistributionSpan compiledSpan_;
  std::unique_ptr<detail::ProfilerScope> profiler_;
  std::optional<DeviceCall> onDevice_;
};

}  // namespace commtrace
