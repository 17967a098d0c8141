// Reads a device's times from events, and turns them into the host's. Only for the polling thread.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "device/cuda.h"
#include "device/mark.h"

namespace commtrace {

class DeviceClock {
 public:
  // Fills in the time of a mark that the device has just been seen to have passed.
  void read(const std::shared_ptr<Mark>& mark) {
    const int64_t seen = now();
    const int64_t time = base_ ? after(base_->event().elapsedTime(mark->event())) : 0;
    mark->reached = time;
    // The device got there between `stillQueued` and `seen`, which bounds the offset between the clocks. The
    // best bounds so far are let go slowly (by 50 parts in a million) to follow their drift.
    const int64_t drift = (seen - offsetTime_) / 20'000;
    offset_ = base_ ? std::max(offset_ - drift, mark->stillQueued - time) : mark->stillQueued - time;
    most_ = base_ ? std::min(most_ + drift, seen - time) : seen - time;
    most_ = std::max(most_, mark->queued - time);
    // On an idle stream the lower one is close, however late this thread runs. An event that is slow to
    // show as done can push it too far.
    offset_ = std::min(offset_, most_);
    offsetTime_ = seen;
    // Elapsed times are floats, so the mark that they are counted from is renewed each second.
    if (!base_ || time - *base_->reached > 1'000'000'000) {
      base_ = mark;
    }
  }

  // The time of a CUDA event that came after `mark`. Empty if the device has not come to it since.
  static std::optional<int64_t> timeAfter(const Mark& mark, void* event) {
    const auto milliseconds = event ? cuda::timeBetween(mark.event().eventId(), event) : std::nullopt;
    return milliseconds >= 0 ? std::optional(*mark.reached + std::llround(*milliseconds * 1e6))
                             : std::nullopt;
  }

  // The estimate of the offset keeps moving, so a span's two ends must be converted together.
  int64_t toHost(int64_t deviceTime) const { return deviceTime + offset_; }
  int64_t toDevice(int64_t hostTime) const { return hostTime - offset_; }

  // The estimate can fall between two things that ran one after the other, which must not change their order.
  // In the result, `deviceTime` is no earlier than `hostTime`.
  DeviceClock notBefore(int64_t hostTime, int64_t deviceTime) const {
    DeviceClock later = *this;
    later.offset_ = std::max(offset_, hostTime - deviceTime);
    return later;
  }

 private:
  int64_t after(double milliseconds) const { return *base_->reached + std::llround(milliseconds * 1e6); }

  std::shared_ptr<Mark> base_;
  int64_t offset_ = 0;
  int64_t most_ = 0;
  int64_t offsetTime_ = 0;
};

}  // namespace commtrace
