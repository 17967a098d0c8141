#include "completion/launch.h"

#include "completion/stream_waits.h"
#include "session/session.h"

namespace commtrace {

void Launch::begin() {
  if (std::exchange(begun_, true)) {
    return;
  }
  if (graph() == nullptr) {
    start_ = device_->mark(stream_);
  } else if (graph()->canBeReplayed() && device_->canBeTimed()) {
    startEvent_ = cuda::captureEvent(stream_);
  }
}

void Launch::end() {
  if (startEvent_ != nullptr) {
    endEvent_ = cuda::captureEvent(stream_);
  }
  if (!start_) {
    return;
  }
  end_ = device_->mark(stream_);
  if (!std::exchange(watched_, true)) {
    launched_ = now();
    device_->watch(communicator_, shared_from_this());
  }
  if (const auto session = Session::current()) {
    session->part<StreamWaits>().launched(Lock(), device_, stream_, calls.back()->rows());
  }
}

void Launch::close() {
  if (Graph* captured = graph()) {
    Graph::Span span{communicator_, startEvent_, endEvent_, precision_ == Precision::Exact, {}};
    for (const auto& call : calls) {
      span.calls.push_back(call->positionInGraph());
    }
    captured->add(Lock(), std::move(span));
  } else if (!watched_ || !end_) {
    endUntimed();
  }
  closed_ = true;
}

void Launch::fail(std::string_view error) {
  failed_ = true;
  for (const auto& call : calls) {
    call->failed(error);
  }
}

bool Launch::progress(const DeviceClock& estimate, LaneHistory& lane) {
  if (failed_ || !start_->reached) {
    return failed_;
  }
  int64_t start = std::max(*start_->reached, lane.end.value_or(INT64_MIN));
  // A launch takes microseconds, unless NCCL first connects the ranks. The stream is idle meanwhile. A
  // later launch of the same kind is slow only because its thread was held up, perhaps with the kernel
  // running.
  constexpr int64_t kSetUp = 10'000'000;
  const uint64_t kind = calls.front()->kind();
  if (launched_ - start_->queued > kSetUp && !lane.kindsLaunched.contains(kind)) {
    start = std::max(start, estimate.toDevice(launched_));
  }
  const bool over = closed_ && end_ && end_->reached;
  if (over) {
    lane.end = std::max(*end_->reached, lane.end.value_or(INT64_MIN));
    lane.kindsLaunched.insert(kind);
    start = std::min(start, *lane.end);
  }
  const DeviceClock clock = estimate.notBefore(lane.endOnHost, start);
  if (over) {
    lane.endOnHost = clock.toHost(*lane.end);
  }
  for (const auto& call : calls) {
    if (over || !started_) {
      call->startedOnDevice(clock.toHost(start), start_->stream);
    }
    if (over) {
      call->doneOnDevice(lane.endOnHost, precision_ == Precision::Exact, precision_ != Precision::Bounds);
    }
  }
  started_ = true;
  return over;
}

void Launch::endUntimed() {
  if (!failed_) {
    for (const auto& call : calls) {
      call->done(0, false);
    }
  }
}

void Launch::aborted(const void* communicator) {
  if (communicator == communicator_) {
    fail(kAbortedError);
  }
}

}  // namespace commtrace
