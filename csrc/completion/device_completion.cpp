#include "completion/device_completion.h"

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "completion/nccl_hooks.h"
#include "completion/nccl_launcher.h"
#include "completion/unseen_launch.h"
#include "device/device.h"
#include "session/session.h"

namespace commtrace {
namespace {

// What a Work, or the backend's watchdog, can tell of the launches behind it.
struct Outcome {
  void fail(std::string_view error) const {
    for (const auto& weak : launches) {
      if (const auto launch = weak.lock()) {
        launch->fail(error);
      }
    }
    tellUnseen([&](UnseenLaunch& launch) { launch.fail(error); });
  }

  template <class Tell>
  void tellUnseen(Tell&& tell) const {
    if (const auto launch = unseen.lock()) {
      std::invoke(tell, *launch);
    }
  }

  c10::SmallVector<std::weak_ptr<Launch>, 1> launches;
  std::weak_ptr<UnseenLaunch> unseen;
};

// The watchdog reports every call's outcome, up to 100 ms late. False if no report will come.
bool followWatchdog(c10d::Work& work, const Outcome& outcome) {
  // In this mode NCCL starts no watchdog.
  const bool blocks = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
  const auto report = [outcome](c10::ivalue::Future& future) {
    const bool hasResult = !future.hasError() && future.constValue().isInt();
    const auto result =
        hasResult ? static_cast<c10d::WorkResult>(future.constValue().toInt()) : c10d::WorkResult::UNKNOWN;
    if (result == c10d::WorkResult::SUCCESS) {
      outcome.tellUnseen(&UnseenLaunch::seenOver);
    } else {
      outcome.fail(result == c10d::WorkResult::TIMEOUT ? "the backend's watchdog timed out"
                                                       : "the backend reported an error");
    }
  };
  try {
    if (const auto future = blocks ? nullptr : work.getFutureResult()) {
      future->addCallback(report, /*uses_future=*/false);
      return true;
    }
  } catch (const std::exception&) {
    // This backend reports none.
  }
  return false;
}

class SeenOnDevice final : public Completion {
 public:
  SeenOnDevice(Outcome outcome, c10d::Work& work)
      : outcome_(std::move(outcome)), work_(work), backendReports_(followWatchdog(work, outcome_)) {}

  void afterWait(int64_t, int64_t) override { outcome_.tellUnseen(&UnseenLaunch::waited); }
  void waitFailed(std::string_view error) override { outcome_.fail(error); }

  void seenComplete() override {
    // Only an unseen launch needs the answer, and not every backend's Work will give one.
    outcome_.tellUnseen([&](UnseenLaunch& launch) {
      const std::exception_ptr error = work_.exception();
      error ? launch.fail(messageOf(error)) : launch.seenOver();
    });
  }

  void dropped() override {
    if (!backendReports_) {
      outcome_.tellUnseen(&UnseenLaunch::losesSight);
    }
  }

 private:
  const Outcome outcome_;
  c10d::Work& work_;
  const bool backendReports_;
};

WorkPointer traceOnDevice(WorkPointer work, Calls calls, Outcome outcome) {
  // A capture is no call, and neither is a wait in it.
  if (!work || calls.empty() || calls.front()->graph() != nullptr) {
    return work;
  }
  auto completion = std::make_unique<SeenOnDevice>(std::move(outcome), *work);
  return traceWork(std::move(work), std::move(calls), std::move(completion));
}

WorkPointer traceLaunches(WorkPointer work, const Launches& launches) {
  Calls calls;
  Outcome outcome;
  for (const auto& launch : launches) {
    calls.append(launch->calls);
    outcome.launches.push_back(launch);
  }
  return traceOnDevice(std::move(work), std::move(calls), std::move(outcome));
}

// Left pending, they would look like a hang.
void endUntimed(const Calls& calls) {
  for (const auto& call : calls) {
    call->done(0, false);
  }
}

WorkPointer traceUnseen(WorkPointer work, const std::shared_ptr<Device>& device, Calls calls,
                        std::shared_ptr<Mark> entered) {
  if (!work || !entered) {
    endUntimed(calls);
    return work;
  }
  const auto launch = std::make_shared<UnseenLaunch>(device, calls, std::move(entered));
  device->watch(launch.get(), launch);
  return traceOnDevice(std::move(work), std::move(calls), {{}, launch});
}

struct Batch {
  bool open = false;
  // The calls whose launch will not be seen.
  Calls unseen;
  std::shared_ptr<Device> device;
};

Batch& threadBatch() {
  thread_local Batch batch;
  return batch;
}

}  // namespace

DeviceCall::DeviceCall(Session& session, const Message& message, const std::shared_ptr<Call>& call)
    : isP2P_(message.isP2P()), isAsync_(message.isAsync) {
  if (call->site().isNccl && isNcclHooked()) {
    NcclLauncher& launcher = NcclLauncher::ofThisThread();
    // A barrier's tensor gives only the kind of device, and the backend picks which.
    launcher.expect(call, message.op == Op::Barrier ? message.device->type() : *message.device);
    launcher.enterBackend();
    return;
  }
  device_ = session.part<Devices>().of(*message.device);
  if (!threadBatch().open) {
    const c10::Stream stream = cuda::currentStream(device_->id());
    const Precision precision = message.timedInPart           ? Precision::Bounds
                                : device_->unseenLaunches > 0 ? Precision::ExactEnd
                                                              : Precision::Exact;
    inCallersStream_ = std::make_shared<Launch>(device_, cuda::handleOf(stream), stream, precision);
    inCallersStream_->calls.push_back(call);
    inCallersStream_->begin();
  }
}

WorkPointer DeviceCall::follow(const std::shared_ptr<Call>& call, WorkPointer work) {
  if (device_) {
    return followUnseen(call, std::move(work));
  }
  NcclLauncher& launcher = NcclLauncher::ofThisThread();
  const Launches launches = launcher.leaveBackend();
  call->returned(false);
  // A send or receive without a Work is in a batch that C++ has begun.
  if (!threadBatch().open && !(isP2P_ && !work)) {
    endUntimed(launcher.takeUnlaunched());
  }
  return traceLaunches(std::move(work), launches);
}

WorkPointer DeviceCall::followUnseen(const std::shared_ptr<Call>& call, WorkPointer work) {
  const bool ranInCallersStream = inCallersStream_ && !work && !isP2P_ && !isAsync_;
  if (ranInCallersStream) {
    inCallersStream_->end();
    inCallersStream_->close();
  }
  call->returned(false);
  if (!inCallersStream_) {
    threadBatch().device = device_;
    threadBatch().unseen.push_back(call);
    return work;
  }
  return ranInCallersStream ? work : traceUnseen(std::move(work), device_, {call}, inCallersStream_->start());
}

void DeviceCall::threw(const std::shared_ptr<Call>& call, std::string_view error, bool tookPart) {
  if (!device_) {
    NcclLauncher& launcher = NcclLauncher::ofThisThread();
    const Launches launches = launcher.leaveBackend();
    launcher.forget(*call);
    // A backend that waits for its own kernel can throw after the peers have seen the call.
    tookPart = !launches.empty();
    for (const auto& launch : launches) {
      launch->fail(error);
    }
  }
  call->threw(error, tookPart);
}

void beginBatch() { threadBatch() = {true, {}, nullptr}; }

WorkPointer endBatch(c10::function_ref<WorkPointer()> launch) {
  const Batch batch = std::exchange(threadBatch(), {});
  const bool canMark = batch.device && batch.unseen.front()->graph() == nullptr;
  auto entered = canMark ? batch.device->mark(cuda::currentStream(batch.device->id())) : nullptr;
  NcclLauncher& launcher = NcclLauncher::ofThisThread();
  launcher.enterBackend();
  WorkPointer work;
  try {
    work = launch();
  } catch (const std::exception&) {
    const std::string error = messageOf(std::current_exception());
    for (const auto& launched : launcher.leaveBackend()) {
      launched->fail(error);
    }
    for (const Calls& calls : {batch.unseen, launcher.takeUnlaunched()}) {
      for (const auto& call : calls) {
        call->failed(error);
      }
    }
    throw;
  }
  const Launches launches = launcher.leaveBackend();
  endUntimed(launcher.takeUnlaunched());
  return batch.device ? traceUnseen(std::move(work), batch.device, batch.unseen, std::move(entered))
                      : traceLaunches(std::move(work), launches);
}

}  // namespace commtrace
