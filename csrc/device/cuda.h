// What the tracer needs of CUDA beyond c10's device interface, which is all to do with graphs.
#pragma once

#include <c10/core/Stream.h>

#include <optional>

namespace commtrace::cuda {

constexpr const char* kLibrary = "libtorch_cuda.so";

// A stream of CUDA's is named by its handle here, so that c10's streams equal those that hooks are passed.
c10::Stream streamOf(c10::Device device, void* handle);
inline void* handleOf(const c10::Stream& stream) { return reinterpret_cast<void*>(stream.id()); }
// For any kind of device.
c10::Stream currentStream(c10::Device device);

// Empty unless the stream is being captured. Then it is CUDA's graph, or null on another kind of device.
std::optional<void*> graphCapturing(const c10::Stream& stream);

// While any thread captures a graph, a query from another breaks the capture, unless that other thread has
// declared itself harmless. This declares it for good, and is false where that cannot be done.
bool relaxCaptureOnThisThread(c10::Device device);

// Adds a node to the stream's graph that records the returned event at each replay. Null if that fails. The
// event is never destroyed, since the graph may outlive the trace.
void* captureEvent(const c10::Stream& stream);
// In milliseconds. Empty until the device has come to both events.
std::optional<float> timeBetween(void* first, void* second);

}  // namespace commtrace::cuda
