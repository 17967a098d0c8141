// Times work on an accelerator without synchronising it. This is all that the tracer asks of a device, and it
// goes through c10's own device interface: it needs no CUDA headers, and tests put a simulated device behind
// it.
#pragma once

#include <c10/core/Event.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

namespace commtrace {

// A point in a stream's queue.
// Using an event makes its device current and then restores the old one, which in CUDA creates a context
// there. A job that never calls set_device() would get one on GPU 0 from every rank, so each use is under a
// guard, which restores the device lazily.
struct Mark {
  explicit Mark(const c10::Stream& stream);
  ~Mark();

  std::optional<c10::Event> event;
  int64_t queued;                  // on the host's clock
  std::optional<int64_t> reached;  // on the device's
};

class Device {
 public:
  explicit Device(c10::Device device);
  ~Device();

  // Marks the current stream. Null while a graph is being captured, and where marks do not work.
  std::shared_ptr<Mark> mark() noexcept;

  // Calls `progress` again and again, from one thread at a time, until it returns true.
  void watch(std::function<bool()> progress);
  void poll();
  void stop();

  // Only for use inside `progress`: whether the device has got there, and then when, on the host's clock.
  bool hasReached(const std::shared_ptr<Mark>& mark);
  int64_t hostTimeOf(const Mark& mark) const { return std::max(*mark.reached + offset_, mark.queued); }

  // The end of the latest call on one of the backend's own streams, which the next must wait for.
  struct Lane {
    uint64_t issued = 0;  // guarded by the tracer's lock; the rest belongs to `progress`
    uint64_t settled = 0;
    int64_t end = INT64_MIN;  // on the device's clock
    bool endExact = true;
  };
  std::unordered_map<uint64_t, Lane> lanes;

 private:
  void run();

  const c10::Device device_;
  std::atomic<bool> usable_;

  std::mutex queueMutex_;
  std::condition_variable wake_;
  std::list<std::function<bool()>> queued_;
  bool stopping_ = false;

  // Comes before the tracer's lock.
  std::mutex pollMutex_;
  std::list<std::function<bool()>> watched_;
  std::shared_ptr<Mark> base_;
  int64_t offset_ = 0;
  int64_t offsetTime_ = 0;

  std::thread thread_;
};

class Devices {
 public:
  // These take the tracer's lock themselves.
  std::shared_ptr<Device> of(c10::Device device);
  void poll();
  void stop();

 private:
  std::vector<std::shared_ptr<Device>> all();

  std::unordered_map<c10::Device, std::shared_ptr<Device>> devices_;
};

}  // namespace commtrace
