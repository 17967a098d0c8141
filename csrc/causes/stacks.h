// What the calling thread's Python stack says about a call. Python works that out once for each stack.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "journal/definitions.h"
#include "python/frames.h"

namespace commtrace {

class Session;

// Names a local variable of one of a stack's frames.
struct Probe {
  int depth = -1;
  int slot = 0;
};

// Filled in by commtrace.capture.stacks, where each field is explained.
struct StackInfo {
  Id stack = 0;
  Id cause = 0;
  Id detail = 0;
  bool inCheckpoint = false;
  bool recomputing = false;
  bool inOptimizer = false;
  bool blockingP2P = false;
  Probe optimizerResult;
  Probe tensor;
  Probe operatorSchema;
  Probe argumentIndex;
  Probe arguments;
  int refiner = -1;
  std::vector<Probe> refinerProbes;
};

// The calling thread's stack. It is valid until the caller returns to Python.
class CallStack {
 public:
  explicit CallStack(Session& session);

  bool runsPython() const { return count_ > 0; }
  const StackInfo& info() const { return *info_; }
  // Borrowed, and null if unbound.
  PyObject* local(Probe probe) const {
    return probe.depth < 0 ? nullptr : commtraceFrameLocal(&frames_[probe.depth], probe.slot);
  }

 private:
  uint64_t hash() const;
  StackInfo describe(Session& session) const;

  std::array<CommtraceFrame, 256> frames_;
  size_t count_;
  std::shared_ptr<const StackInfo> info_;
};

// By a hash of code addresses and offsets. Python keeps those code objects alive until it clears this.
using Stacks = std::unordered_map<uint64_t, std::shared_ptr<const StackInfo>>;

}  // namespace commtrace
