// Device memory is the host's. Copies and fills really happen, in their stream's order.
#include <driver_types.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "stream.h"
#include "tally.h"

namespace {
auto& pinnedMutex = *new std::mutex;
// From a block's end to its start. Blocks are never freed.
auto& pinnedBlocks = *new std::map<char*, char*>;

int allocateZeros(void** memory, size_t size) {
  if (posix_memalign(memory, 512, size) != 0) {
    return cudaErrorMemoryAllocation;
  }
  std::memset(*memory, 0, size);
  return cudaSuccess;
}
}  // namespace

extern "C" {

SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

int cudaMalloc(void** memory, size_t size) {
  tally(__func__);
  return allocateZeros(memory, size);
}

int cudaHostAlloc(void** memory, size_t size) {
  tally(__func__);
  if (const int error = allocateZeros(memory, size)) {
    return error;
  }
  const std::lock_guard lock(pinnedMutex);
  char* start = static_cast<char*>(*memory);
  pinnedBlocks[start + size] = start;
  return cudaSuccess;
}

int cudaFree(void* memory) {
  tally(__func__);
  for (Stream* stream : Stream::all()) {
    stream->synchronize();
  }
  std::free(memory);
  return cudaSuccess;
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, char* pointer) {
  tally(__func__);
  const std::lock_guard lock(pinnedMutex);
  const auto block = pinnedBlocks.upper_bound(pointer);
  *attributes = {};
  if (block != pinnedBlocks.end() && block->second <= pointer) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

int cudaMemcpyAsync(void* to, const char* from, size_t size, cudaMemcpyKind kind, void* stream) {
  tally(__func__);
  if (kind == cudaMemcpyHostToDevice) {
    // The caller may reuse pageable memory as soon as this returns.
    Stream::of(stream).push([to, staged = std::string(from, size)](StreamClock&) {
      staged.copy(static_cast<char*>(to), staged.size());
    });
  } else {
    Stream::of(stream).push([=](StreamClock&) { std::memmove(to, from, size); });
  }
  return cudaSuccess;
}

int cudaMemsetAsync(void* to, int byte, size_t size, void* stream) {
  tally(__func__);
  Stream::of(stream).push([=](StreamClock&) { std::memset(to, byte, size); });
  return cudaSuccess;
}
}
