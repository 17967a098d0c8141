// What the calling thread's Python stack says about a call. Python works that out once for each stack.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "causes/running_node.h"
#include "collectives/sites.h"
#include "journal/definitions.h"
#include "python/describer.h"
#include "python/frames.h"

namespace commtrace {

class Session;

// Names a local variable of one of a stack's frames.
struct Probe {
  int depth = -1;
  int slot = 0;
};

// Filled in by commtrace.capture.stacks, which explains the fields.
struct StackInfo {
  Id stack = 0;
  Id cause = 0;
  Id detail = 0;
  bool inCheckpoint = false;
  bool recomputing = false;
  bool inOptimizer = false;
  bool blockingP2P = false;
  bool madeNode = false;
  Probe optimizerResult;
  Probe tensor;
  Probe operatorSchema;
  Probe argumentIndex;
  Probe arguments;
  int refiner = -1;
  std::vector<Probe> refinerProbes;

  // Guarded by the tracer's lock.
  mutable LastAnswer<6, Id> lastContext;
  mutable LastAnswer<8, Site> lastSite;
};

// The calling thread's stack. It is valid until the caller returns to Python.
class CallStack {
 public:
  explicit CallStack(Session& session);

  bool runsPython() const { return count_ > 0; }
  const StackInfo& info() const { return *info_; }
  const RunningNode& node() const { return node_; }
  // The first argument of each frame, outermost first. Needs the GIL.
  py::list firstArguments() const;
  // Borrowed, and null if unbound.
  PyObject* local(Probe probe) const {
    return probe.depth < 0 ? nullptr : commtraceFrameLocal(&frames_[probe.depth], probe.slot);
  }

 private:
  StackInfo describe(Session& session, py::handle describer) const;

  RunningNode node_;
  std::shared_ptr<const StackInfo> info_;
  size_t count_ = 0;
  std::array<CommtraceFrame, 256> frames_;
};

// Whose code a frame runs. Frames beyond a boundary, such as the caller of backward(), are left out.
enum class Role { User, Torch, Standard, Boundary };

// All are keyed on code addresses and offsets. Python keeps that code alive until it is told to forget it.
struct Stacks {
  std::unordered_map<uint64_t, std::shared_ptr<const StackInfo>> known;  // guarded by the tracer's lock

  // The parts of stacks, guarded by the GIL. With them, most new stacks need no Python, which takes hundreds
  // of microseconds to read one.
  std::unordered_map<uint64_t, Role> roles;
  std::unordered_map<uint64_t, StackInfo> shapes;
  std::unordered_map<uint64_t, std::array<Id, 3>> lines;
};

}  // namespace commtrace
