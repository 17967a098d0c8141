#include "interception/profiler_tag.h"

namespace commtrace {
namespace {

bool hasRowSplits(const Operator& op, Arguments arguments) {
  return op.inSplits >= 0 &&
         !(arguments[op.inSplits].toListRef().empty() && arguments[op.outSplits].toListRef().empty());
}

std::string ncclNameOf(const Operator& op, Arguments arguments) {
  std::string name = op.name.substr(op.name.rfind(':') + 1);
  if (name.ends_with('_')) {
    name.pop_back();
  }
  if (op.isSymmetric) {
    return op.name;
  }
  if (op.op == Op::AllToAll) {
    return hasRowSplits(op, arguments) ? "all_to_allv" : "all_to_all";
  }
  return name == "allgather" || op.op == Op::Recv || op.op == Op::Barrier ? nameOf(op.op) : name;
}

}  // namespace

detail::GroupLabel labelOf(const std::string& name, const std::string& description, int size,
                           const std::vector<int64_t>& ranks) {
  detail::GroupLabel label(std::tie(name, description));
  label.size = size;
  if (!ranks.empty()) {
    const int64_t stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
    const auto breaksRange = [&](int64_t first, int64_t second) { return second - first != stride; };
    label.firstRank = static_cast<int>(ranks[0]);
    label.rankStride = stride >= 0 && std::ranges::adjacent_find(ranks, breaksRange) == ranks.end()
                           ? static_cast<int>(stride)
                           : -1;
  }
  return label;
}

std::unique_ptr<detail::ProfilerScope> tagForProfiler(const Operator& op, Arguments arguments,
                                                      const Message& message, const Call& call) {
  const Group& group = call.group();
  // NCCL counts a whole gather or scatter on every rank, and a send's or receive's buffer as both in and out.
  int64_t in = message.in.numel;
  int64_t out = message.out.numel;
  if (message.isP2P()) {
    in = out = in + out;
  } else if (message.op == Op::Gather) {
    out = in * group.size;
  } else if (message.op == Op::Scatter) {
    in = out * group.size;
  }
  // It gives all_to_all_single's splits as they were passed, in rows, and no others but all_to_all's.
  const auto splits = [&](int position, const Payload& payload) {
    return position >= 0                ? arguments[position].toIntVector()
           : message.op == Op::AllToAll ? payload.splits.value_or(std::vector<int64_t>())
                                        : std::vector<int64_t>();
  };
  const int rank = op.peer >= 0 || message.isP2P() ? static_cast<int>(message.peer) : group.rank;
  const auto info = std::make_shared<ParamCommsDebugInfo>(
      std::make_tuple(call.seq() + 1, message.isP2P()),
      labelOf(group.name, group.description, group.size, group.ranks), rank, ncclNameOf(op, arguments), in,
      out, message.dtype.value_or(at::kFloat), splits(op.inSplits, message.in),
      splits(op.outSplits, message.out), message.isAsync);
  if (message.op == Op::Barrier || (op.input < 0 && op.output < 0)) {
    return std::make_unique<detail::ProfilerScope>(info);
  }
  return std::make_unique<detail::ProfilerScope>(info, arguments[op.input >= 0 ? op.input : op.output],
                                                 arguments[op.output >= 0 ? op.output : op.input]);
}

}  // namespace commtrace
