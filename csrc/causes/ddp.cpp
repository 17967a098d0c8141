#include "causes/ddp.h"

#include "causes/cause_tables.h"
#include "session/session.h"

namespace commtrace {

bool explainReducerCall(const Lock& lock, Session& session, const RunningNode& node,
                        std::optional<c10::ScalarType> dtype, Cause& cause) {
  // In a static graph's first step, DDP reduces every bucket from a callback, after the last node. Otherwise
  // the reducer is the one piece of C++ that communicates from a gradient's accumulator.
  const bool afterLastNode = node.inBackward() && !node.exists;
  if (!afterLastNode && node.parameter == nullptr) {
    return false;
  }
  cause.cause = session.definitions.string(lock, "ddp");
  if (afterLastNode) {
    cause.detail = session.definitions.string(lock, "static graph");
    return true;
  }
  // No gradient is of integers, and the map of used parameters is.
  if (dtype == c10::kInt) {
    cause.detail = session.definitions.string(lock, "unused parameters");
    return true;
  }
  Modules& modules = session.part<CauseTables>().modules;
  const ModuleInfo* owner = modules.ownerOf(lock, node.parameter);
  if (ModuleInfo* wrapper = owner ? modules.peek(lock, owner->dataParallel) : nullptr) {
    // The reducer always launches its buckets in order.
    cause.numbers.bucket = wrapper->bucketsReduced++;
    cause.detail = session.definitions.string(lock, "bucket " + std::to_string(cause.numbers.bucket));
  }
  return true;
}

}  // namespace commtrace
