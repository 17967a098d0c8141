// An asynchronous call on a backend whose launches cannot be seen. Its kernel runs on a stream of the
// backend's own, so all that can be had is bounds: from the caller's stream, from a wait, or from the
// backend's word.
#pragma once

#include "collectives/call.h"
#include "device/device.h"

namespace commtrace {

class UnseenLaunch final : public Watched {
 public:
  UnseenLaunch(std::shared_ptr<Device> device, Calls calls, std::shared_ptr<Mark> entered)
      : device_(std::move(device)), calls_(std::move(calls)), entered_(std::move(entered)) {
    ++device_->unseenLaunches;
  }

  // The current stream has just been told to wait for it.
  void waited();
  void seenOver();
  // Neither the backend nor a wait can show the end any more.
  void losesSight() { outOfSight_ = true; }
  void fail(std::string_view error);

  bool progress(const DeviceClock& clock, LaneHistory& lane) override;
  void endUntimed() override;

 private:
  const std::shared_ptr<Device> device_;
  const Calls calls_;
  const std::shared_ptr<Mark> entered_;
  std::shared_ptr<Mark> left_;  // guarded by the tracer's lock
  bool started_ = false;
  std::atomic<bool> failed_{false}, outOfSight_{false};
  std::atomic<int64_t> seenOver_{0};
};

}  // namespace commtrace
