#include "nccl_kernel.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "job.h"

namespace {

// Larger messages take their time, and move nothing.
constexpr size_t kMostBytesMoved = 64 << 10;

struct Launch {
  long number;
  long ns;
  bool isReplayed;
};

bool isMessage(const Call& call) { return call.op == "send" || call.op == "recv"; }

// nccl-tests' size times its bus bandwidth factor.
double wireBytes(const Call& call) {
  const double others = call.comm->size - 1;
  if (call.op == "all_gather" || call.op == "gather") {
    return call.bytes * others;
  }
  if (call.op == "all_reduce") {
    return 2 * call.bytes * others / call.comm->size;
  }
  if (call.op == "reduce_scatter" || call.op == "all_to_all") {
    return call.bytes * others / call.comm->size;
  }
  return call.bytes;
}

// Posts the time and this rank's part, and gives the key of the other posts. Members that disagree never
// meet.
std::string enter(const Call& call, long now) {
  Communicator& comm = *call.comm;
  std::string ownKey, othersKey;
  if (isMessage(call)) {
    const std::string channel = call.op + std::to_string(call.peer);
    ownKey = comm.nextKey(channel);
    const std::string position = ownKey.substr(channel.size());
    othersKey = (call.op == "send" ? "recv" : "send") + std::to_string(comm.rank) + position;
  } else {
    ownKey = othersKey = comm.nextKey("all") + call.op + std::to_string(call.bytes);
  }
  const bool moves = call.in && call.bytes <= kMostBytesMoved;
  const std::string part = moves ? std::string(static_cast<const char*>(call.in), call.bytes) : "";
  comm.post(ownKey, std::to_string(now) + "\n" + part);
  return othersKey;
}

void deliver(const Call& call, int member, const std::string& data) {
  char* out = static_cast<char*>(call.out);
  if (data.empty()) {
    return;
  }
  if (call.op == "all_to_all") {
    const size_t part = call.bytes / call.comm->size;
    data.copy(out + member * part, part, call.comm->rank * part);
  } else if (call.op == "all_gather" || (call.op == "gather" && call.comm->rank == call.peer)) {
    data.copy(out + member * call.bytes, call.bytes);
  } else if (call.op != "gather" && out && member == call.peer) {
    data.copy(out, call.bytes);
  }
}

// Returns once every member has entered, or the communicator is aborted.
void meet(const Call& call, const std::string& key, StreamClock& clock) {
  for (int member = 0; member < call.comm->size; ++member) {
    if (isMessage(call) && member != call.peer) {
      continue;
    }
    const std::string post = call.comm->fetch(key, member);
    if (post.empty()) {
      return clock.advanceTo(unixNs());
    }
    const size_t endOfTime = post.find('\n');
    clock.advanceTo(std::stol(post.substr(0, endOfTime)));
    deliver(call, member, post.substr(endOfTime + 1));
  }
}

void logKernel(const std::vector<Call>& calls, Launch launch, long start, long end, bool aborted) {
  static FILE* const log = std::fopen(processLog("kernels").c_str(), "w");
  for (const Call& call : calls) {
    std::fprintf(log,
                 R"({"op":"%s","communicator":"%s","bytes":%zu,"launch":%ld,"replayed":%d,)"
                 R"("launch_ns":%ld,"start_ns":%ld,"end_ns":%ld,"aborted":%d})"
                 "\n",
                 call.op.c_str(), call.comm->name.c_str(), call.bytes, launch.number, launch.isReplayed,
                 launch.ns, start, end, aborted);
  }
  std::fflush(log);
}

void runKernel(const std::vector<Call>& calls, Launch launch, StreamClock& clock) {
  const long start = clock.now();
  double sent = 0, received = 0;
  std::vector<std::string> keys;
  for (const Call& call : calls) {
    keys.push_back(enter(call, start));
    (call.op == "recv" ? received : sent) += wireBytes(call);
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    meet(calls[i], keys[i], clock);
  }
  const bool aborted = calls[0].comm->aborted;
  if (!aborted) {
    const double bytesPerNs = std::stod(setting("MOCK_GPU_GBPS", "0.2"));
    clock.advanceTo(clock.now() + std::lround(std::max(sent, received) / bytesPerNs));
  }
  logKernel(calls, launch, start, clock.now(), aborted);
}

}  // namespace

void launchNcclKernel(const std::vector<Call>& calls) {
  static std::atomic<long> launches = 0;
  Stream& origin = Stream::of(calls[0].stream);
  origin.launch([calls, isReplayed = origin.capture != nullptr](Stream& stream) {
    Communicator& comm = *calls[0].comm;
    const Launch launch{launches++, Stream::queueTime(), isReplayed};
    const auto kernel = [calls, launch, before = comm.endOfLastKernel.load()](StreamClock& clock) {
      clock.advanceTo(await(before));
      runKernel(calls, launch, clock);
    };
    stream.push(kernel, launch.ns);
    comm.endOfLastKernel = stream.mark();
  });
}
