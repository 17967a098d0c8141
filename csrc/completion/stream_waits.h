// Records where a stream is made to wait for a collective on another. Work.wait(), a future's callbacks and
// FSDP's own events all come down to an event that is recorded behind the collective and then waited for.
#pragma once

#include <unordered_map>

#include "device/device.h"
#include "device/imports.h"
#include "session/recording.h"

namespace commtrace {

class Session;

class StreamWaits {
 public:
  void launched(const Lock&, std::shared_ptr<Device> device, const c10::Stream& stream,
                const Rows<format::Collective>& rows);
  void eventRecorded(const Lock&, void* event, void* stream);
  // Takes the tracer's lock itself.
  void aboutToWait(Session& session, void* stream, void* event);

 private:
  struct Awaited {
    uint64_t serial;
    std::shared_ptr<Device> device;
    c10::SmallVector<std::pair<std::weak_ptr<Recording>, int64_t>, 1> ids;
    // The streams that are behind it already, its own among them.
    c10::SmallVector<void*, 4> streams;
  };

  // For each stream and each event, the latest collective that it is behind.
  std::unordered_map<void*, std::shared_ptr<Awaited>> streams_, events_;
  uint64_t launches_ = 0;
};

void hookEvents(const Imports& library);

}  // namespace commtrace
