// Times work on an accelerator without synchronising it. The job's threads queue marks, and one thread for
// each device finds out when they were reached.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "device/device_clock.h"

namespace commtrace {

// What each thing in a lane hands on to the next.
struct LaneHistory {
  std::optional<int64_t> end;  // on the device's clock
  int64_t endOnHost = 0;       // as it was recorded
  std::unordered_set<uint64_t> kindsLaunched;
};

// Something queued on a device, whose record waits for times. It must hold no tensor, since the polling
// thread is the last to let go of it.
class Watched {
 public:
  virtual ~Watched() = default;
  // Runs on the polling thread while this is the oldest in its lane. True once there is nothing more to
  // learn.
  virtual bool progress(const DeviceClock& clock, LaneHistory& lane) = 0;
  // The device can no longer be timed. Left pending, the record would look like a hang.
  virtual void endUntimed() {}
  virtual void aborted(const void* /*communicator*/) {}
};

constexpr std::string_view kAbortedError = "its communicator was aborted before it had finished";

// Whether the user has left device timing on.
bool wantsDeviceTimes();

class Device {
 public:
  Device(c10::Device device, std::atomic<uint16_t>& streamsMet, bool stopped);
  ~Device() { stop(); }

  c10::Device id() const { return device_; }
  bool canBeTimed() const { return usable_; }

  // Null where marks do not work. The stream must not be in a capture.
  std::shared_ptr<Mark> mark(const c10::Stream& stream) noexcept;
  // Things that run one after another, such as a communicator's kernels, share a lane.
  void watch(const void* lane, std::shared_ptr<Watched> watched);

  // To be called before the abort, which lets hung kernels end as if they had succeeded.
  void aborting(const void* communicator);
  // Returns once the records show all that the device had done, or after a short time. With `patience`, it
  // also waits for work that is still queued, until the device has stood still for that many nanoseconds.
  void catchUp(int64_t patience = 0);
  void stop();

  // Launches whose start cannot be seen, and which others may therefore be queued behind.
  std::atomic<int> unseenLaunches{0};

 private:
  struct Queue {
    uint16_t number = 0;
    std::deque<std::shared_ptr<Mark>> marks;
  };
  struct Lane {
    std::deque<std::shared_ptr<Watched>> watched;
    LaneHistory history;
  };
  using Guard = std::unique_lock<std::mutex>;

  void run();
  void pollStreams(Guard& guard);
  void advanceLanes(Guard& guard);
  void giveUp(std::string_view reason);

  const c10::Device device_;
  std::atomic<uint16_t>& streamsMet_;
  std::atomic<bool> usable_;
  DeviceClock clock_;

  // Guards the rest. It is never held in a call to the device, nor together with the tracer's lock.
  std::mutex mutex_;
  std::condition_variable wake_, polled_;
  std::unordered_map<c10::StreamId, Queue> queues_;
  std::unordered_map<const void*, Lane> lanes_;
  size_t marksQueued_ = 0, watching_ = 0;
  uint64_t polls_ = 0;
  int64_t lastReached_ = 0;
  bool stopping_;

  std::thread thread_;
};

// A device without an index is the current one.
c10::Device withIndex(c10::Device device);

class Devices {
 public:
  // These take the tracer's lock themselves.
  std::shared_ptr<Device> of(c10::Device device);
  std::vector<std::shared_ptr<Device>> all();
  // Also those that are met later, by a call that another thread began before the last trace ended.
  void stop();

 private:
  bool stopped_ = false;
  std::atomic<uint16_t> streamsMet_{0};
  std::unordered_map<c10::Device, std::shared_ptr<Device>> devices_;
};

}  // namespace commtrace
