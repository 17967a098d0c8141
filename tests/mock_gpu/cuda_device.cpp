// What the runtime and the driver say about the device.
#include <dlfcn.h>
#include <driver_types.h>

#include <climits>
#include <cstring>
#include <initializer_list>

#include "tally.h"

namespace {
constexpr int kDriverVersion = 13020;
constexpr int kComputeCapability = 8;
constexpr int kMultiprocessors = 132;
// The programming guide's limits for compute capability 8.0.
constexpr int kSharedMemory = 48 << 10;
constexpr int kSharedMemoryOptIn = 163 << 10;
constexpr int kSharedMemoryOfAMultiprocessor = 164 << 10;
constexpr int kMostBlocks[] = {INT_MAX, 65535, 65535};
constexpr size_t kGlobalMemory = 8UL << 30;

// Only a number: a process has one device, whichever it names.
thread_local int currentDevice = 0;

int notSupported() { return cudaErrorNotSupported; }
}  // namespace

extern "C" {

ANSWERS(cudaGetDeviceCount, 8)
ANSWERS(cudaGetDevice, currentDevice)
ANSWERS(cudaDriverGetVersion, kDriverVersion)
ANSWERS(cuDriverGetVersion, kDriverVersion)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)

int cudaSetDevice(int index) {
  tally(__func__);
  currentDevice = index;
  return cudaSuccess;
}

int cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  tally(__func__);
  *device = {};
  std::strcpy(device->name, "Mock GPU");
  device->major = kComputeCapability;
  device->warpSize = 32;
  device->multiProcessorCount = kMultiprocessors;
  device->totalGlobalMem = kGlobalMemory;
  device->maxThreadsPerBlock = 1024;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->sharedMemPerBlock = kSharedMemory;
  device->sharedMemPerBlockOptin = kSharedMemoryOptIn;
  device->sharedMemPerMultiprocessor = kSharedMemoryOfAMultiprocessor;
  for (const int axis : {0, 1, 2}) {
    device->maxThreadsDim[axis] = 1024;
    device->maxGridSize[axis] = kMostBlocks[axis];
  }
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute) {
  tally(__func__);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = kComputeCapability;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessors;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = kMostBlocks[0];
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = kSharedMemory;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = kSharedMemoryOptIn;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = kSharedMemoryOfAMultiprocessor;
      break;
    default:
      *value = 0;
  }
  return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  tally(__func__);
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

int cudaDeviceGetPCIBusId(char* id, int, int) {
  tally(__func__);
  std::strcpy(id, "0000:00:00.0");
  return cudaSuccess;
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  tally(__func__);
  *free = *total = kGlobalMemory;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  tally(__func__);
  *flags = 0;
  *active = 1;
  return cudaSuccess;
}

int cuCtxGetCurrent(void** context) {
  tally(__func__);
  static int onlyContext;
  *context = &onlyContext;
  return cudaSuccess;
}

// torch looks many functions up at once, so one that the mock lacks fails only when it is called.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                     int* status) {
  tally(__func__);
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(notSupported);
  if (status) {
    *status = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}
}
