#include "collectives/device.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "clock.h"
#include "collectives/graph_capture.h"
#include "lock.h"

namespace commtrace {
namespace {

bool canBeTimed(c10::Device device) {
  const char* setting = std::getenv("COMMTRACE_DEVICE_TIMING");
  return (setting == nullptr || std::string_view(setting) != "0") && RelaxedCapture::isPossibleOn(device);
}

void giveUp(std::atomic<bool>& usable, const std::exception& error) {
  if (usable.exchange(false)) {
    const std::string_view text = error.what();
    std::fprintf(stderr, "commtrace: warning: device times will be missing, and the job goes on: %s\n",
                 std::string(text.substr(0, text.find('\n'))).c_str());
  }
}

}  // namespace

Mark::Mark(const c10::Stream& stream) : queued(now()) {
  const c10::DeviceGuard guard(stream.device());
  event.emplace(stream.device_type(), c10::EventFlag::BACKEND_DEFAULT).record(stream);
}

Mark::~Mark() {
  try {
    const c10::DeviceGuard guard(event->device());
    event.reset();
  } catch (const std::exception&) {
    // The device has failed, or the process is exiting.
  }
}

Device::Device(c10::Device device)
    : device_(device), usable_(canBeTimed(device)), thread_([this] { run(); }) {}

Device::~Device() { stop(); }

std::shared_ptr<Mark> Device::mark() noexcept {
  try {
    if (!usable_) {
      return nullptr;
    }
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
    if (mayBeCapturing(stream)) {
      return nullptr;
    }
    return std::make_shared<Mark>(stream);
  } catch (const std::exception& error) {
    giveUp(usable_, error);
    return nullptr;
  }
}

bool Device::hasReached(const std::shared_ptr<Mark>& mark) {
  if (mark->reached) {
    return true;
  }
  if (!mark->event->query()) {
    return false;
  }
  const int64_t seen = now();
  // Elapsed times are floats, so the mark that they are counted from is renewed each second.
  const int64_t time =
      base_ ? *base_->reached + std::llround(base_->event->elapsedTime(*mark->event) * 1e6) : 0;
  mark->reached = time;
  // The device got there after the mark was queued and before it was seen. The least such delay gives the
  // offset between the clocks, which is let go slowly (by 50 parts in a million) to follow their drift.
  offset_ = base_ ? std::min(offset_ + (seen - offsetTime_) / 20'000, seen - time) : seen - time;
  offset_ = std::max(offset_, mark->queued - time);
  offsetTime_ = seen;
  if (!base_ || time - *base_->reached > 1'000'000'000) {
    base_ = mark;
  }
  return true;
}

void Device::watch(std::function<bool()> progress) {
  const std::lock_guard<std::mutex> guard(queueMutex_);
  if (!stopping_) {
    queued_.push_back(std::move(progress));
    wake_.notify_one();
  }
}

void Device::poll() {
  const std::lock_guard<std::mutex> polling(pollMutex_);
  {
    const std::lock_guard<std::mutex> guard(queueMutex_);
    watched_.splice(watched_.end(), queued_);
  }
  if (watched_.empty()) {
    return;
  }
  const RelaxedCapture relaxed(device_);
  try {
    const c10::DeviceGuard guard(device_);
    watched_.remove_if([](auto& progress) { return progress(); });
  } catch (const std::exception& error) {
    giveUp(usable_, error);
    watched_.clear();
  }
}

void Device::run() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  try {
    // Otherwise this thread's first call would make a context on device 0.
    if (usable_) {
      c10::impl::VirtualGuardImpl(device_.type()).setDevice(device_);
    }
  } catch (const std::exception& error) {
    giveUp(usable_, error);
  }
  for (bool idle = true;;) {
    {
      std::unique_lock<std::mutex> guard(queueMutex_);
      wake_.wait(guard, [&] { return stopping_ || !idle || !queued_.empty(); });
      if (stopping_) {
        return;
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    poll();
    const std::lock_guard<std::mutex> polling(pollMutex_);
    idle = watched_.empty();
  }
}

void Device::stop() {
  {
    const std::lock_guard<std::mutex> guard(queueMutex_);
    stopping_ = true;
    queued_.clear();
  }
  wake_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
  usable_ = false;
  const std::lock_guard<std::mutex> polling(pollMutex_);
  watched_.clear();
  base_.reset();
}

std::shared_ptr<Device> Devices::of(c10::Device device) {
  if (!device.has_index()) {
    device = c10::impl::VirtualGuardImpl(device.type()).getDevice();
  }
  const Lock lock;
  auto& known = devices_[device];
  return known ? known : known = std::make_shared<Device>(device);
}

std::vector<std::shared_ptr<Device>> Devices::all() {
  std::vector<std::shared_ptr<Device>> devices;
  const Lock lock;
  for (const auto& pair : devices_) {
    devices.push_back(pair.second);
  }
  return devices;
}

void Devices::poll() {
  for (const auto& device : all()) {
    device->poll();
  }
}

void Devices::stop() {
  for (const auto& device : all()) {
    device->stop();
  }
}

}  // namespace commtrace
