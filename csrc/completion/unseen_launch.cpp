#include "completion/unseen_launch.h"

namespace commtrace {

void UnseenLaunch::waited() {
  const c10::Stream stream = cuda::currentStream(device_->id());
  auto mark = cuda::graphCapturing(stream) ? nullptr : device_->mark(stream);
  const Lock lock;
  left_ = left_ ? left_ : std::move(mark);
}

void UnseenLaunch::seenOver() {
  int64_t never = 0;
  seenOver_.compare_exchange_strong(never, now());
}

void UnseenLaunch::fail(std::string_view error) {
  failed_ = true;
  for (const auto& call : calls_) {
    call->failed(error);
  }
}

bool UnseenLaunch::progress(const DeviceClock& clock, LaneHistory&) {
  const bool outOfSight = outOfSight_;
  const auto left = (Lock(), left_);
  int64_t end = seenOver_;
  if (left && left->reached) {
    end = std::min(end != 0 ? end : INT64_MAX, clock.toHost(*left->reached));
  }
  const bool over = failed_ || (entered_->reached && (end != 0 || (outOfSight && !left)));
  if (entered_->reached && (over || !std::exchange(started_, true))) {
    const int64_t start = clock.toHost(*entered_->reached);
    for (const auto& call : calls_) {
      call->startedOnDevice(start, /*stream=*/0);
      if (over && !failed_) {
        call->done(end != 0 ? std::max(start, end) : 0, /*exact=*/false);
      }
    }
  }
  device_->unseenLaunches -= over;
  return over;
}

void UnseenLaunch::endUntimed() {
  if (!failed_) {
    for (const auto& call : calls_) {
      call->done(0, false);
    }
  }
}

}  // namespace commtrace
