// Kernels compute nothing and take no time, but for torch.cuda._sleep(n), which takes n nanoseconds.
#include <driver_types.h>

#include <cstring>

#include "job.h"
#include "stream.h"
#include "tally.h"

namespace {
const void* sleepKernel = nullptr;

int launchKernel(const void* kernel, void** arguments, void* stream) {
  if (kernel == sleepKernel) {
    Stream::of(stream).push(
        [ns = *static_cast<long*>(arguments[0])](StreamClock& clock) { clock.advanceTo(clock.now() + ns); });
  }
  return cudaSuccess;
}
}  // namespace

extern "C" {

ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 1)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 1)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaLaunchKernelExC)
SUCCEEDS(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)

int cublasGetMathMode(void*, int* mode) {
  tally(__func__);
  *mode = 0;
  return 0;
}

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  tally(__func__);
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

// The next two are the compiler's bookkeeping, not calls that a program makes, so they are not tallied.
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  if (std::strstr(name, "spin_kernel")) {
    sleepKernel = kernel;
  }
}

int __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

int __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  tally("cudaLaunchKernel");
  return launchKernel(kernel, arguments, stream);
}

int cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  tally(__func__);
  return launchKernel(kernel, arguments, stream);
}

int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  tally(__func__);
  Stream::of(stream).push([=](StreamClock& clock) {
    function(data);
    clock.advanceTo(unixNs());
  });
  return cudaSuccess;
}
}
