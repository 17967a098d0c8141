// NCCL's collectives and messages, and the groups that launch several as one kernel.
#include <algorithm>
#include <utility>

#include "nccl_kernel.h"

namespace {

// Indexed by ncclDataType_t.
constexpr int kElementSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

thread_local int groupDepth = 0;
// A list of calls for each communicator, in the order of their first calls.
thread_local std::vector<std::vector<Call>> groupedCalls;

int launchUnlessGrouped() {
  if (groupDepth == 0) {
    for (const auto& calls : std::exchange(groupedCalls, {})) {
      launchNcclKernel(calls);
    }
  }
  return 0;
}

int enqueue(const Call& call) {
  const auto kernel =
      std::ranges::find_if(groupedCalls, [&](const auto& calls) { return calls[0].comm == call.comm; });
  (kernel == groupedCalls.end() ? groupedCalls.emplace_back() : *kernel).push_back(call);
  return launchUnlessGrouped();
}

}  // namespace

// `chunks` is how many times `count` elements the input holds. The variadic part is what NCCL takes between
// the type and the stream. Each Config variant takes one more argument, which is ignored.
#define COLLECTIVE(name, op, peer, chunks, ...)                                                \
  int name(const void* in, void* out, size_t count, int type, __VA_ARGS__, void* stream) {     \
    return enqueue({op, comm, stream, in, out, count * kElementSizes[type] * (chunks), peer}); \
  }                                                                                            \
  [[gnu::alias(#name)]] int name##Config(const void*, void*, size_t, int, __VA_ARGS__, void*);

extern "C" {

COLLECTIVE(ncclAllReduce, "all_reduce", comm->rank, 1, int /*reduction*/, Communicator* comm)
COLLECTIVE(ncclAllGather, "all_gather", -1, 1, Communicator* comm)
COLLECTIVE(ncclReduceScatter, "reduce_scatter", -1, comm->size, int /*reduction*/, Communicator* comm)
COLLECTIVE(ncclAlltoAll, "all_to_all", -1, comm->size, Communicator* comm)
COLLECTIVE(ncclBroadcast, "broadcast", root, 1, int root, Communicator* comm)
COLLECTIVE(ncclGather, "gather", root, 1, int root, Communicator* comm)
COLLECTIVE(ncclReduce, "reduce", -1, 1, int /*reduction*/, int /*root*/, Communicator* comm)

int ncclBcast(void* buffer, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclSend(const void* in, size_t count, int type, int peer, Communicator* comm, void* stream) {
  return enqueue({"send", comm, stream, in, nullptr, count * kElementSizes[type], peer});
}

int ncclRecv(void* out, size_t count, int type, int peer, Communicator* comm, void* stream) {
  return enqueue({"recv", comm, stream, nullptr, out, count * kElementSizes[type], peer});
}

int ncclGroupStart() {
  ++groupDepth;
  return 0;
}

int ncclGroupEnd() {
  --groupDepth;
  return launchUnlessGrouped();
}

int ncclRedOpCreatePreMulSum() { return 0; }
int ncclRedOpDestroy() { return 0; }
}
