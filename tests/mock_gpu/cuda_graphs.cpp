// Capture and replay. A graph is never freed, and is its own instance.
#include <driver_types.h>

#include "stream.h"
#include "tally.h"

namespace {
int captureStatus(void* stream) {
  return Stream::of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
}
}  // namespace

extern "C" {

SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)

int cudaStreamBeginCapture(void* stream) {
  tally(__func__);
  Stream::of(stream).capture = new Graph;
  return cudaSuccess;
}

int cudaStreamIsCapturing(void* stream, int* status) {
  tally(__func__);
  *status = captureStatus(stream);
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void* stream, int* status, size_t* id, Graph** graph, void**, void**,
                             size_t* dependencyCount) {
  tally(__func__);
  Graph* capture = Stream::of(stream).capture;
  *status = captureStatus(stream);
  if (id) {
    *id = reinterpret_cast<size_t>(capture);
  }
  if (graph) {
    *graph = capture;
  }
  if (dependencyCount) {
    *dependencyCount = 0;
  }
  return cudaSuccess;
}

int cudaStreamEndCapture(void* origin, Graph** graph) {
  tally(__func__);
  *graph = Stream::of(origin).capture;
  for (Stream* stream : Stream::all()) {
    if (stream->capture == *graph) {
      stream->capture = nullptr;
    }
  }
  return cudaSuccess;
}

int cudaGraphGetNodes(Graph* graph, void*, size_t* count) {
  tally(__func__);
  *count = graph->nodes.size();
  return cudaSuccess;
}

int cudaGraphInstantiate(Graph** instance, Graph* graph) {
  tally(__func__);
  *instance = graph;
  return cudaSuccess;
}

int cudaGraphInstantiateWithFlags(Graph** instance, Graph* graph) {
  tally(__func__);
  *instance = graph;
  return cudaSuccess;
}

int cudaGraphLaunch(Graph* graph, void* stream) {
  tally(__func__);
  Stream::of(stream).launch(*graph);
  return cudaSuccess;
}
}
