// One launch on a stream, which may carry several calls. It is timed by a mark on each side.
#pragma once

#include "collectives/call.h"
#include "device/device.h"

namespace commtrace {

// What the two marks are to the calls' own communication.
enum class Precision { Exact, ExactEnd, Bounds };

class Launch final : public Watched, public std::enable_shared_from_this<Launch> {
 public:
  // Launches with the same `communicator` run one after another, whatever their streams.
  Launch(std::shared_ptr<Device> device, const void* communicator, c10::Stream stream, Precision precision)
      : device_(std::move(device)), communicator_(communicator), stream_(stream), precision_(precision) {}

  bool goesTo(const void* communicator, void* stream) const {
    return communicator == communicator_ && stream == cuda::handleOf(stream_);
  }
  bool hasBegun() const { return begun_; }
  // Null in a capture.
  const std::shared_ptr<Mark>& start() const { return start_; }

  // These are for the thread that launches. A call may launch several kernels, each between `begin` and
  // `end`, and `close` says that no more will follow.
  void begin();
  void end();
  void close();
  void blur() { precision_ = Precision::Bounds; }

  // No end that the device reports afterwards counts.
  void fail(std::string_view error);

  bool progress(const DeviceClock& estimate, LaneHistory& lane) override;
  void endUntimed() override;
  void aborted(const void* communicator) override;

  Calls calls;  // fixed from the first `begin`

 private:
  Graph* graph() const { return calls.front()->graph(); }

  const std::shared_ptr<Device> device_;
  const void* const communicator_;
  const c10::Stream stream_;
  Precision precision_;
  bool begun_ = false, watched_ = false, started_ = false;
  std::shared_ptr<Mark> start_, end_;
  // The first launch's return, on the host's clock.
  int64_t launched_ = 0;
  // In a capture, these stand for the marks.
  void *startEvent_ = nullptr, *endEvent_ = nullptr;
  // Until it is set, `end_` and `precision_` belong to the thread that launches.
  std::atomic<bool> closed_{false};
  std::atomic<bool> failed_{false};
};

}  // namespace commtrace
