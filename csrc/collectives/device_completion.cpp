#include "collectives/device_completion.h"

#include <cstdlib>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "session.h"

namespace commtrace {
namespace {

// One launch on the device, which may carry several calls. The job's threads add marks, and the device's
// watcher turns them into times.
class DeviceSpan {
 public:
  // `left` is given for a call that ran on the caller's own stream. Any other runs in the backend's `lane`.
  DeviceSpan(Device& device, Calls calls, std::shared_ptr<Mark> entered, std::shared_ptr<Mark> left,
             uint64_t lane)
      : device_(device), calls_(std::move(calls)), entered_(std::move(entered)), left_(std::move(left)) {
    if (!left_) {
      const Lock lock;
      lane_ = &device.lanes[lane];
      position_ = ++lane_->issued;
    }
  }

  // Only the first wait can show the end.
  void waited(std::shared_ptr<Mark> before, std::shared_ptr<Mark> after) {
    const Lock lock;
    if (!left_ && before && after) {
      beforeWait_ = std::move(before);
      left_ = std::move(after);
    }
  }

  void seenOver() {
    int64_t never = 0;
    seenOver_.compare_exchange_strong(never, now());
  }

  // Neither the backend nor a wait can show the end any more.
  void losesSight() { outOfSight_ = true; }

  void fail(std::string_view error) {
    failed_ = true;
    for (const auto& call : calls_) {
      call->failed(error);
    }
  }

  // Holding a Work holds its tensors, so this is only for jobs that have turned the backend's timing on.
  void takeDurationFrom(WorkPointer work) { timedWork_ = std::move(work); }

  // True once there is nothing more to learn.
  bool progress() {
    if (!started_ && device_.hasReached(entered_)) {
      started_ = true;
      for (const auto& call : calls_) {
        call->startedOnDevice(device_.hostTimeOf(*entered_));
      }
    }
    if (failed_ || !started_) {
      return failed_;
    }
    if (timedWork_ && settleByDuration()) {
      return true;
    }
    const bool outOfSight = outOfSight_;
    const auto [beforeWait, left] = (Lock(), std::pair(beforeWait_, left_));
    if (left && device_.hasReached(left) && (!beforeWait || device_.hasReached(beforeWait))) {
      // The stream stood still for longer than the host took between the two marks only if it was held.
      constexpr int64_t kNoise = 10'000;
      const bool exact =
          !beforeWait || *left->reached - *beforeWait->reached > left->queued - beforeWait->queued + kNoise;
      const int64_t end = *left->reached;
      settle(exact || seenOver_ == 0 ? end : std::min(end, seenOver_ - toHost()), exact);
      return true;
    }
    if (seenOver_ != 0 && !(beforeWait && device_.hasReached(beforeWait))) {
      // The stream has not even come to the wait, if there is one, so that will not show the end.
      settle(seenOver_ - toHost(), false);
      return true;
    }
    if (outOfSight && !left && !timedWork_) {
      for (const auto& call : calls_) {
        call->done(0, false);
      }
      return true;
    }
    return false;
  }

 private:
  // Times stay on the device's clock until they are written, since the estimate of this offset keeps moving.
  int64_t toHost() const { return device_.hostTimeOf(*entered_) - *entered_->reached; }

  // A call starts when its caller's stream has come to it, and the one before it in its lane has ended.
  std::pair<int64_t, bool> start() const {
    const int64_t entered = *entered_->reached;
    if (lane_ == nullptr || (lane_->settled + 1 == position_ && lane_->end <= entered)) {
      return {entered, true};
    }
    const bool known = lane_->settled + 1 == position_ && lane_->endExact;
    return {known ? lane_->end : entered, known};
  }

  bool settleByDuration() {
    try {
      if (!timedWork_->isCompleted() || timedWork_->exception()) {
        return false;
      }
      const int64_t duration = std::llround(timedWork_->getDuration() * 1e6);
      const auto [time, exact] = start();
      if (exact) {
        settle(time + duration, true);
        return true;
      }
    } catch (const std::exception&) {
      // This backend keeps no durations after all.
    }
    timedWork_.reset();
    return false;
  }

  void settle(int64_t end, bool endExact) {
    const auto [time, startExact] = start();
    end = std::max(end, time);
    for (const auto& call : calls_) {
      call->doneOnDevice(time + toHost(), end + toHost(), startExact, endExact);
    }
    if (lane_ != nullptr && position_ > lane_->settled) {
      lane_->settled = position_;
      lane_->end = end;
      lane_->endExact = endExact;
    }
  }

  Device& device_;
  Calls calls_;
  std::shared_ptr<Mark> entered_, beforeWait_, left_;
  Device::Lane* lane_ = nullptr;
  uint64_t position_ = 0;
  WorkPointer timedWork_;
  bool started_ = false;
  std::atomic<bool> failed_{false};
  std::atomic<bool> outOfSight_{false};
  std::atomic<int64_t> seenOver_{0};
};

class SeenOnDevice final : public Completion {
 public:
  SeenOnDevice(std::shared_ptr<Device> device, std::weak_ptr<DeviceSpan> span, c10d::Work& work,
               bool backendReports)
      : device_(std::move(device)), span_(std::move(span)), work_(work), backendReports_(backendReports) {}

  void beforeWait() override { before() = span_.expired() ? nullptr : device_->mark(); }

  void afterWait(int64_t, int64_t) override {
    auto first = std::move(before());
    if (const auto span = span_.lock()) {
      span->waited(std::move(first), device_->mark());
    }
  }

  void waitFailed(std::string_view error) override {
    before().reset();
    if (const auto span = span_.lock()) {
      span->fail(error);
    }
  }

  void seenComplete() override {
    const auto span = span_.lock();
    if (const std::exception_ptr error = work_.exception(); span && error) {
      span->fail(messageOf(error));
    } else if (span) {
      span->seenOver();
    }
  }

  void dropped() override {
    if (const auto span = backendReports_ ? nullptr : span_.lock()) {
      span->losesSight();
    }
  }

 private:
  // Several threads may wait on one Work.
  static std::shared_ptr<Mark>& before() {
    thread_local std::shared_ptr<Mark> mark;
    return mark;
  }

  std::shared_ptr<Device> device_;
  std::weak_ptr<DeviceSpan> span_;
  c10d::Work& work_;
  const bool backendReports_;
};

// NCCL's watchdog reports every call's outcome, up to 100 ms late. That is all there is for one that nobody
// waits on, such as DDP's. False if no report will come.
bool followOutcome(c10d::Work& work, const std::weak_ptr<DeviceSpan>& weak) {
  // In this mode NCCL starts no watchdog.
  if (c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)) {
    return false;
  }
  const auto report = [weak](c10::ivalue::Future& outcome) {
    const auto span = weak.lock();
    if (!span) {
      return;
    }
    const bool hasResult = !outcome.hasError() && outcome.constValue().isInt();
    const auto result =
        hasResult ? static_cast<c10d::WorkResult>(outcome.constValue().toInt()) : c10d::WorkResult::UNKNOWN;
    if (result == c10d::WorkResult::SUCCESS) {
      span->seenOver();
    } else {
      span->fail(result == c10d::WorkResult::TIMEOUT ? "the backend's watchdog timed out"
                                                     : "the backend reported an error");
    }
  };
  try {
    if (const auto outcome = work.getFutureResult()) {
      outcome->addCallback(report, /*uses_future=*/false);
      return true;
    }
  } catch (const std::exception&) {
    // This backend reports none, so only a wait or a poll can end the call.
  }
  return false;
}

WorkPointer followLaunch(const std::shared_ptr<Device>& device, Calls calls, std::shared_ptr<Mark> entered,
                         uint64_t lane, WorkPointer work) {
  auto left = entered && !work ? device->mark() : nullptr;
  if (!entered || (!work && !left)) {
    // Captured into a graph, or on a device that cannot be timed. Left pending, it would look like a hang.
    for (const auto& call : calls) {
      call->done(0, false);
    }
    return work;
  }
  const auto span = std::make_shared<DeviceSpan>(*device, calls, std::move(entered), std::move(left), lane);
  if (work) {
    if (c10d::getCvarBool({"TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"}, false)) {
      span->takeDurationFrom(work);
    }
    auto completion = std::make_unique<SeenOnDevice>(device, span, *work, followOutcome(*work, span));
    work = traceWork(std::move(work), std::move(calls), std::move(completion));
  }
  device->watch([span] { return span->progress(); });
  return work;
}

struct Batch {
  bool open = false;
  std::shared_ptr<Device> device;
  Calls calls;
};

Batch& threadBatch() {
  thread_local Batch batch;
  return batch;
}

// NCCL keeps a stream for each group, and one for each peer of sends and receives outside a batch.
uint64_t laneOf(const Call& call, int64_t peer) {
  return uint64_t{call.group().id} << 32 | static_cast<uint32_t>(peer);
}

}  // namespace

DeviceLaunch::DeviceLaunch(Session& session, const Message& message, const Call& call)
    : device_(session.devices.of(*message.device)),
      entered_(threadBatch().open ? nullptr : device_->mark()),
      lane_(laneOf(call, message.isP2P() ? message.peer : -1)),
      isP2P_(message.isP2P()) {}

WorkPointer DeviceLaunch::follow(const std::shared_ptr<Call>& call, WorkPointer work) {
  call->returned(false);
  if (Batch& batch = threadBatch(); batch.open) {
    batch.device = device_;
    batch.calls.push_back(call);
    return work;
  }
  // A send or receive without a Work is in a batch that C++ has begun, whose launch cannot be seen.
  return followLaunch(device_, {call}, isP2P_ && !work ? nullptr : entered_, lane_, work);
}

void beginBatch() { threadBatch() = {true, nullptr, {}}; }

WorkPointer endBatch(c10::function_ref<WorkPointer()> launch) {
  const Batch batch = std::exchange(threadBatch(), {});
  if (batch.calls.empty()) {
    return launch();
  }
  auto entered = batch.device->mark();
  WorkPointer work;
  try {
    work = launch();
  } catch (const std::exception&) {
    for (const auto& call : batch.calls) {
      call->failed(messageOf(std::current_exception()));
    }
    throw;
  }
  return followLaunch(batch.device, batch.calls, std::move(entered), laneOf(*batch.calls.front(), -1), work);
}

}  // namespace commtrace
