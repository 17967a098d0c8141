#include "device/mark.h"

#include <c10/core/DeviceGuard.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/clock.h"

namespace commtrace {
namespace {

template <class Flag = c10::EventFlag>
constexpr Flag timingFlag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;
  }
}

class EventPool {
 public:
  static EventPool& shared() {
    static auto* const pool = new EventPool;
    return *pool;
  }

  std::unique_ptr<c10::Event> take(c10::Device device) {
    const std::lock_guard guard(mutex_);
    auto& spare = spare_[device];
    if (spare.empty()) {
      return std::make_unique<c10::Event>(device.type(), timingFlag());
    }
    auto event = std::move(spare.back());
    spare.pop_back();
    return event;
  }

  void giveBack(c10::Device device, std::unique_ptr<c10::Event> event) {
    const std::lock_guard guard(mutex_);
    spare_[device].push_back(std::move(event));
  }

 private:
  std::mutex mutex_;
  std::unordered_map<c10::Device, std::vector<std::unique_ptr<c10::Event>>> spare_;
};

}  // namespace

Mark::Mark(const c10::Stream& target, uint16_t streamNumber)
    : stream(streamNumber),
      queued(now()),
      device_(target.device()),
      event_(EventPool::shared().take(device_)) {
  // Recording makes the event's device current and then restores the old one, which in CUDA creates a context
  // there. A job that never calls set_device() would get one on GPU 0 from every rank. A guard restores
  // lazily.
  const c10::DeviceGuard guard(device_);
  event_->record(target);
}

Mark::~Mark() { EventPool::shared().giveBack(device_, std::move(event_)); }

}  // namespace commtrace
