#include "device/cuda.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/imports.h"

namespace commtrace::cuda {
namespace {

// CUDA keeps a thread's last error, and torch's next check would raise it in the job.
bool succeeded(int status) {
  static const auto takeLastError = functionIn<int()>(kLibrary, "cudaGetLastError");
  if (status != 0) {
    takeLastError();
  }
  return status == 0;
}

// torch 2.11 has no such query, and captures only on CUDA.
template <class Stream>
bool isCapturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return stream.device().is_cuda();  // on ROCm, where it cannot be told
  }
}

}  // namespace

c10::Stream streamOf(c10::Device device, void* handle) {
  return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
}

c10::Stream currentStream(c10::Device device) {
  static const auto current =
      functionIn<int32_t(int32_t, void**)>(kLibrary, "aoti_torch_get_current_cuda_stream");
  void* handle = nullptr;
  return device.is_cuda() && current && current(device.index(), &handle) == 0
             ? streamOf(device, handle)
             : c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

std::optional<void*> graphCapturing(const c10::Stream& stream) {
  // CUDA 13 gave the second version the plain name, and one more result.
  using Query = int(void* stream, int* status, void* id, void** graph, void*, void*, void*);
  static Query* const second = functionIn<Query>(kLibrary, "cudaStreamGetCaptureInfo_v2");
  static Query* const query = second ? second : functionIn<Query>(kLibrary, "cudaStreamGetCaptureInfo");
  void* graph = nullptr;
  if (!stream.device().is_cuda() || query == nullptr) {
    return isCapturing(stream) ? std::optional(graph) : std::nullopt;
  }
  int status = 0;
  const bool known = succeeded(query(handleOf(stream), &status, nullptr, &graph, nullptr, nullptr, nullptr));
  return known && status == 0 ? std::nullopt : std::optional(graph);
}

bool relaxCaptureOnThisThread(c10::Device device) {
  using Exchange = int(int* mode);
  Exchange* exchange = functionIn<Exchange>("libc10_cuda.so", "cudaThreadExchangeStreamCaptureMode");
  exchange =
      exchange ? exchange : functionIn<Exchange>("libc10_hip.so", "hipThreadExchangeStreamCaptureMode");
  int relaxed = 2;
  return !device.is_cuda() || (exchange != nullptr && exchange(&relaxed) == 0);
}

void* captureEvent(const c10::Stream& stream) {
  static const auto create = functionIn<int(void**, unsigned)>(kLibrary, "cudaEventCreateWithFlags");
  static const auto record = functionIn<int(void*, void*, unsigned)>(kLibrary, "cudaEventRecordWithFlags");
  constexpr unsigned kExternal = 1;
  void* event = nullptr;
  const bool added = create && record && succeeded(create(&event, 0)) &&
                     succeeded(record(event, handleOf(stream), kExternal));
  return added ? event : nullptr;
}

std::optional<float> timeBetween(void* first, void* second) {
  static const auto elapsed = functionIn<int(float*, void*, void*)>(kLibrary, "cudaEventElapsedTime");
  float milliseconds = 0;
  return elapsed && succeeded(elapsed(&milliseconds, first, second)) ? std::optional(milliseconds)
                                                                     : std::nullopt;
}

}  // namespace commtrace::cuda
