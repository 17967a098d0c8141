// A point in a stream's queue, whose time the device will tell.
#pragma once

#include <c10/core/Event.h>

#include <memory>
#include <optional>

namespace commtrace {

// Its event comes from a pool and goes back there. None is ever destroyed: that call can block behind a hung
// collective, and so can hang the thread that should report it.
class Mark {
 public:
  Mark(const c10::Stream& stream, uint16_t streamNumber);
  Mark(const Mark&) = delete;
  ~Mark();

  const c10::Event& event() const { return *event_; }

  const uint16_t stream;
  const int64_t queued;  // on the host's clock
  // These two are only for the polling thread.
  int64_t stillQueued = queued;    // when it was last known to be, on the host's clock
  std::optional<int64_t> reached;  // on the device's

 private:
  const c10::Device device_;
  std::unique_ptr<c10::Event> event_;
};

}  // namespace commtrace
