// Streams, and the events that order and time them.
#include <driver_types.h>

#include "stream.h"
#include "tally.h"

namespace {

struct Event {
  const bool isTimed = true;
  std::atomic<Mark> mark;
  // Set if it was last recorded during a capture, where it is only an edge of the graph.
  std::atomic<Graph*> captured = nullptr;

  int record(Stream& stream, bool isExternal) {
    captured = isExternal ? nullptr : stream.capture.load();
    if (!captured) {
      stream.launch([this](Stream& target) { mark = target.mark(); });
    }
    return cudaSuccess;
  }

  int query() const {
    if (captured) {
      return cudaErrorCapturedEvent;
    }
    const Mark last = mark;
    return !last || *last ? cudaSuccess : cudaErrorNotReady;
  }
};

}  // namespace

#define CREATES_A_STREAM(name)  \
  int name(Stream** stream) {   \
    tally(#name);               \
    *stream = Stream::create(); \
    return cudaSuccess;         \
  }

extern "C" {

CREATES_A_STREAM(cudaStreamCreate)
CREATES_A_STREAM(cudaStreamCreateWithFlags)
CREATES_A_STREAM(cudaStreamCreateWithPriority)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaEventDestroy)

int cudaStreamGetPriority(void*, int* priority) {
  tally(__func__);
  *priority = 0;
  return cudaSuccess;
}

int cudaStreamQuery(void* stream) {
  tally(__func__);
  return Stream::of(stream).isIdle() ? cudaSuccess : cudaErrorNotReady;
}

int cudaStreamSynchronize(void* stream) {
  tally(__func__);
  if (Stream::of(stream).capture) {
    return cudaErrorStreamCaptureUnsupported;
  }
  Stream::of(stream).synchronize();
  return cudaSuccess;
}

int cudaDeviceSynchronize() {
  tally(__func__);
  for (Stream* stream : Stream::all()) {
    stream->synchronize();
  }
  return cudaSuccess;
}

int cudaStreamWaitEvent(void* stream, Event* event) {
  tally(__func__);
  if (Graph* graph = event->captured) {
    Stream::of(stream).capture = graph;
  } else {
    Stream::of(stream).push(
        [mark = event->mark.load()](StreamClock& clock) { clock.advanceTo(await(mark)); });
  }
  return cudaSuccess;
}

int cudaEventCreate(Event** event) {
  tally(__func__);
  *event = new Event;
  return cudaSuccess;
}

int cudaEventCreateWithFlags(Event** event, unsigned flags) {
  tally(__func__);
  *event = new Event{.isTimed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

int cudaEventRecord(Event* event, void* stream) {
  tally(__func__);
  return event->record(Stream::of(stream), false);
}

int cudaEventRecordWithFlags(Event* event, void* stream, unsigned flags) {
  tally(__func__);
  return event->record(Stream::of(stream), flags & cudaEventRecordExternal);
}

int cudaEventQuery(Event* event) {
  tally(__func__);
  return event->query();
}

int cudaEventSynchronize(Event* event) {
  tally(__func__);
  await(event->mark);
  return cudaSuccess;
}

int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  tally(__func__);
  if (start->captured || end->captured) {
    return cudaErrorCapturedEvent;
  }
  // Each is read once, because a graph's launch on another thread can record it again.
  const Mark from = start->mark, to = end->mark;
  if (!from || !to || !start->isTimed || !end->isTimed) {
    return cudaErrorInvalidResourceHandle;
  }
  if (!*from || !*to) {
    return cudaErrorNotReady;
  }
  *milliseconds = (*to - *from) / 1e6;
  return cudaSuccess;
}
}
