// Keeps device timing out of the way of CUDA graphs. CUDA's functions are found at run time, among the
// libraries that torch has loaded, so the tracer needs neither its headers nor its toolkit.
#pragma once

#include <c10/core/Stream.h>
#include <dlfcn.h>

namespace commtrace {

template <class Function>
Function* loadedFunction(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? reinterpret_cast<Function*>(dlsym(handle, name)) : nullptr;
}

// True where it cannot be told. `stream` is its device's current one.
template <class Stream>
bool mayBeCapturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    // torch 2.11 has no such query.
    static const auto currentStream =
        loadedFunction<int32_t(int32_t, void**)>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
    static const auto isCapturing =
        loadedFunction<int(void*, int*)>("libtorch_cuda.so", "cudaStreamIsCapturing");
    void* handle = nullptr;
    int status = 0;
    return stream.device().is_cuda() &&
           (!currentStream || !isCapturing || currentStream(stream.device_index(), &handle) != 0 ||
            isCapturing(handle, &status) != 0 || status != 0);
  }
}

// While any thread captures a graph, a query from another breaks the capture, unless that other thread has
// declared itself harmless, as this does for its lifetime.
class RelaxedCapture {
 public:
  static bool isPossibleOn(c10::Device device) { return !device.is_cuda() || exchangeMode() != nullptr; }

  explicit RelaxedCapture(c10::Device device) : exchange_(device.is_cuda() ? exchangeMode() : nullptr) {
    swap();
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { swap(); }

 private:
  using Exchange = int(int* mode);

  static Exchange* exchangeMode() {
    static Exchange* const cuda =
        loadedFunction<Exchange>("libc10_cuda.so", "cudaThreadExchangeStreamCaptureMode");
    static Exchange* const hip =
        loadedFunction<Exchange>("libc10_hip.so", "hipThreadExchangeStreamCaptureMode");
    return cuda ? cuda : hip;
  }

  void swap() {
    if (exchange_ != nullptr) {
      exchange_(&mode_);
    }
  }

  Exchange* exchange_;
  int mode_ = 2;  // cudaStreamCaptureModeRelaxed
};

}  // namespace commtrace
