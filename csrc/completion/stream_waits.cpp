#include "completion/stream_waits.h"

#include "completion/nccl_launcher.h"
#include "graphs/graphs.h"
#include "session/session.h"

namespace commtrace {
namespace {

class WatchedWait final : public Watched {
 public:
  WatchedWait(std::shared_ptr<Mark> mark, Rows<format::StreamWait> rows)
      : mark_(std::move(mark)), rows_(std::move(rows)) {}

  bool progress(const DeviceClock& clock, LaneHistory& lane) override {
    if (!mark_->reached) {
      return false;
    }
    lane.endOnHost = std::max(lane.endOnHost, clock.toHost(*mark_->reached));
    const Lock lock;
    for (const auto& row : rows_) {
      row.slot.update([&](format::StreamWait& record) { record.reached = lane.endOnHost; });
    }
    return true;
  }

 private:
  const std::shared_ptr<Mark> mark_;
  const Rows<format::StreamWait> rows_;
};

template <class... Rest>
void hookEventRecord(const Imports& library, const char* name) {
  static int (*original)(void*, void*, Rest...);
  const auto hook = +[](void* event, void* stream, Rest... rest) {
    if (const auto session = Session::current()) {
      session->guard([&] { session->part<StreamWaits>().eventRecorded(Lock(), event, stream); });
    }
    return original(event, stream, rest...);
  };
  library.redirect(name, original, hook);
}

}  // namespace

void StreamWaits::launched(const Lock&, std::shared_ptr<Device> device, const c10::Stream& stream,
                           const Rows<format::Collective>& rows) {
  auto awaited = std::make_shared<Awaited>(Awaited{++launches_, std::move(device), {}, {}});
  for (const auto& [recording, slot] : rows) {
    awaited->ids.emplace_back(recording, slot.id);
  }
  awaited->streams.push_back(cuda::handleOf(stream));
  streams_[cuda::handleOf(stream)] = std::move(awaited);
}

void StreamWaits::eventRecorded(const Lock&, void* event, void* stream) {
  // Destroyed events stay in the table until their addresses come back, which most soon do.
  if (events_.size() >= (1 << 15)) {
    const uint64_t recent = launches_ - std::min<uint64_t>(launches_, 1 << 10);
    std::erase_if(events_, [&](const auto& pair) { return pair.second->serial <= recent; });
    if (events_.size() >= (1 << 14)) {
      events_.clear();
    }
  }
  if (const auto* latest = valueOf(streams_, stream)) {
    events_[event] = *latest;
  } else {
    events_.erase(event);
  }
}

void StreamWaits::aboutToWait(Session& session, void* handle, void* event) {
  std::shared_ptr<Awaited> awaited;
  {
    const Lock lock;
    const auto* found = valueOf(events_, event);
    if (!found || std::ranges::count((*found)->streams, handle) > 0 ||
        session.part<Graphs>().anyCapturing()) {
      return;
    }
    awaited = *found;
    awaited->streams.push_back(handle);
    // DDP's own stream waits for a stream of callbacks, which waits for the collective.
    auto& latest = streams_[handle];
    latest = latest && latest->serial > awaited->serial ? latest : awaited;
  }
  Device& device = *awaited->device;
  const c10::Stream stream = cuda::streamOf(device.id(), handle);
  // torch makes a stream's device current for the wait.
  if (withIndex(c10::kCUDA) != device.id() || cuda::graphCapturing(stream)) {
    return;
  }
  auto mark = device.mark(stream);
  if (!mark) {
    return;
  }
  Rows<format::StreamWait> rows;
  {
    const Lock lock;
    for (const auto& [weak, id] : awaited->ids) {
      if (const auto recording = weak.lock(); recording && id >= 0) {
        format::StreamWait record{mark->queued, 0, id, 0, nativeThreadId(), mark->stream, 0};
        recording->stamp(lock, record, /*afterOptimizer=*/false);
        rows.push_back({recording, recording->journal.append(record)});
      }
    }
  }
  device.watch(handle, std::make_shared<WatchedWait>(std::move(mark), std::move(rows)));
}

void hookEvents(const Imports& library) {
  hookEventRecord(library, "cudaEventRecord");
  hookEventRecord<unsigned>(library, "cudaEventRecordWithFlags");
  static int (*wait)(void*, void*, unsigned);
  const auto hook = +[](void* stream, void* event, unsigned flags) {
    // A backend's stream that waits for a call's input is not held up by an earlier call, but queued behind
    // it.
    if (const auto session = NcclLauncher::ofThisThread().hasUnlaunched() ? nullptr : Session::current()) {
      session->guard([&] { session->part<StreamWaits>().aboutToWait(*session, stream, event); });
    }
    return wait(stream, event, flags);
  };
  library.redirect("cudaStreamWaitEvent", wait, hook);
}

}  // namespace commtrace
