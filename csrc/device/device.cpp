#include "device/device.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdio>
#include <cstdlib>

#include "base/lock.h"
#include "base/own_thread.h"

namespace commtrace {
namespace {

template <class Map>
auto keysOf(const Map& map, bool (*wanted)(const typename Map::mapped_type&)) {
  std::vector<typename Map::key_type> keys;
  for (const auto& [key, value] : map) {
    if (wanted(value)) {
      keys.push_back(key);
    }
  }
  return keys;
}

}  // namespace

bool wantsDeviceTimes() {
  const char* setting = std::getenv("COMMTRACE_DEVICE_TIMING");
  return setting == nullptr || std::string_view(setting) != "0";
}

Device::Device(c10::Device device, std::atomic<uint16_t>& streamsMet, bool stopped)
    : device_(device),
      streamsMet_(streamsMet),
      usable_(!stopped && wantsDeviceTimes()),
      stopping_(stopped),
      thread_(stopped ? std::thread() : std::thread([this] { run(); })) {}

std::shared_ptr<Mark> Device::mark(const c10::Stream& stream) noexcept {
  try {
    if (!usable_) {
      return nullptr;
    }
    Guard guard(mutex_);
    Queue& queue = queues_[stream.id()];
    const uint16_t number = queue.number = queue.number != 0 ? queue.number : ++streamsMet_;
    guard.unlock();
    auto mark = std::make_shared<Mark>(stream, number);
    guard.lock();
    queue.marks.push_back(mark);
    // Waking the polling thread now could hold this one up between the mark and its kernel.
    ++marksQueued_;
    return mark;
  } catch (const std::exception& error) {
    giveUp(error.what());
    return nullptr;
  }
}

void Device::watch(const void* lane, std::shared_ptr<Watched> watched) {
  const Guard guard(mutex_);
  if (!stopping_) {
    lanes_[lane].watched.push_back(std::move(watched));
    if (watching_++ == 0) {
      wake_.notify_one();
    }
  }
}

void Device::pollStreams(Guard& guard) {
  for (const c10::StreamId stream :
       keysOf(queues_, [](const Queue& queue) { return !queue.marks.empty(); })) {
    auto& marks = queues_[stream].marks;
    // A stream runs in order, so there is no use in asking about any but its oldest mark.
    for (; !marks.empty(); marks.pop_front(), --marksQueued_) {
      const std::shared_ptr<Mark> oldest = marks.front();
      guard.unlock();
      try {
        if (const int64_t asked = now(); usable_ && oldest->event().query()) {
          clock_.read(oldest);
        } else {
          oldest->stillQueued = asked;
        }
      } catch (const std::exception& error) {
        giveUp(error.what());
      }
      guard.lock();
      if (usable_ && !oldest->reached) {
        break;
      }
      lastReached_ = now();
    }
  }
}

void Device::advanceLanes(Guard& guard) {
  for (const void* key : keysOf(lanes_, [](const Lane& lane) { return !lane.watched.empty(); })) {
    Lane& lane = lanes_[key];
    for (; !lane.watched.empty(); lane.watched.pop_front(), --watching_) {
      const std::shared_ptr<Watched> oldest = lane.watched.front();
      guard.unlock();
      const bool over = usable_ ? oldest->progress(clock_, lane.history) : (oldest->endUntimed(), true);
      guard.lock();
      if (!over) {
        break;
      }
    }
    if (lane.watched.empty() && lane.history.kindsLaunched.empty()) {
      lanes_.erase(key);
    }
  }
}

void Device::run() {
  beginOwnThread("commtrace-gpu");
  try {
    if (usable_) {
      TORCH_CHECK(cuda::relaxCaptureOnThisThread(device_), "polling could break the capture of a graph");
      // Otherwise this thread's first call would make a context on device 0.
      c10::impl::VirtualGuardImpl(device_.type()).setDevice(device_);
    }
  } catch (const std::exception& error) {
    giveUp(error.what());
  }
  for (Guard guard(mutex_);;) {
    wake_.wait(guard, [&] { return stopping_ || marksQueued_ + watching_ > 0; });
    if (wake_.wait_for(guard, std::chrono::milliseconds(1), [&] { return stopping_; })) {
      return;
    }
    pollStreams(guard);
    advanceLanes(guard);
    ++polls_;
    polled_.notify_all();
  }
}

void Device::catchUp(int64_t patience) {
  Guard guard(mutex_);
  wake_.notify_one();
  const int64_t began = now();
  while (marksQueued_ > 0 && !stopping_ && now() < std::max(began, lastReached_) + patience) {
    polled_.wait_for(guard, std::chrono::milliseconds(10));
  }
  // The poll that is under way may have looked already.
  const uint64_t enough = polls_ + 2;
  polled_.wait_for(guard, std::chrono::milliseconds(100), [&] { return watching_ == 0 || polls_ >= enough; });
}

void Device::aborting(const void* communicator) {
  catchUp();
  std::vector<std::shared_ptr<Watched>> unsettled;
  {
    const Guard guard(mutex_);
    for (const auto& [key, lane] : lanes_) {
      unsettled.insert(unsettled.end(), lane.watched.begin(), lane.watched.end());
    }
  }
  for (const auto& watched : unsettled) {
    watched->aborted(communicator);
  }
}

void Device::giveUp(std::string_view reason) {
  if (usable_.exchange(false)) {
    std::fprintf(stderr, "commtrace: warning: device times will be missing, and the job goes on: %s\n",
                 std::string(reason.substr(0, reason.find('\n'))).c_str());
  }
}

void Device::stop() {
  Guard guard(mutex_);
  stopping_ = true;
  guard.unlock();
  wake_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
  usable_ = false;
  guard.lock();
  // What is watched holds this device.
  const auto left = std::exchange(lanes_, {});
  watching_ = 0;
  guard.unlock();
}

c10::Device withIndex(c10::Device device) {
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

std::shared_ptr<Device> Devices::of(c10::Device device) {
  device = withIndex(device);
  const Lock lock;
  auto& known = devices_[device];
  return known ? known : known = std::make_shared<Device>(device, streamsMet_, stopped_);
}

std::vector<std::shared_ptr<Device>> Devices::all() {
  std::vector<std::shared_ptr<Device>> devices;
  const Lock lock;
  for (const auto& pair : devices_) {
    devices.push_back(pair.second);
  }
  return devices;
}

void Devices::stop() {
  {
    const Lock lock;
    stopped_ = true;
  }
  for (const auto& device : all()) {
    device->stop();
  }
}

}  // namespace commtrace
