// What the calling thread's Python stack says about a call. Python works that out once for each stack.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "causes/running_node.h"
#include "journal/definitions.h"
#include "python/describer.h"
#include "python/frames.h"

namespace commtrace {

class Session;

// Names a local variable of one of a stack's frames.
struct LocalSlot {
  int16_t depth = -1;
  uint16_t slot = 0;
};

// Filled in by commtrace.capture.context.stacks, which explains the fields. With its key, it fits one cache
// line.
struct StackInfo {
  Id stack = 0;
  Id cause = 0;
  Id detail = 0;
  bool inCheckpoint = false;
  bool recomputing = false;
  bool inOptimizer = false;
  bool blockingP2P = false;
  bool madeNode = false;
  LocalSlot optimizerResult;
  LocalSlot tensor;
  LocalSlot operatorSchema;
  LocalSlot argumentIndex;
  LocalSlot arguments;
  LocalSlot refined;  // an object whose refinement never changes
  int refiner = -1;
};
static_assert(sizeof(StackInfo) <= 48);

// Ids of strings: the function, the line's code, and `file:line`.
using SourceLine = std::array<Id, 3>;

// The id of a stack of the user's lines, innermost first, or 0 for none. Takes the tracer's lock itself.
Id defineStack(Session& session, const std::vector<SourceLine>& lines);

// The calling thread's stack. It is valid until the caller returns to Python.
class CallStack {
 public:
  COMMTRACE_HOT explicit CallStack(Session& session);

  bool runsPython() const { return key_.frame != nullptr; }
  const StackInfo& info() const { return info_; }
  const RunningNode& node() const { return node_; }
  // The first argument of each frame, outermost first. Needs the GIL.
  COMMTRACE_RARE static py::list firstArguments();
  // Borrowed, and null if unbound.
  PyObject* local(LocalSlot variable) const {
    return variable.depth < 0 ? nullptr : commtraceFrameLocal(key_.frame, variable.depth, variable.slot);
  }

 private:
  friend class EnclosingStack;

  COMMTRACE_RARE void learn(Session& session);

  RunningNode node_;
  CommtraceStackKey key_;
  StackInfo info_;
};

// While the call that a stack ends in runs, stacks inside it need not walk its frames again.
class EnclosingStack {
 public:
  EnclosingStack() = default;
  EnclosingStack(const EnclosingStack&) = delete;
  // Greenlets share a thread and end their calls in any order. The outer call may then be over already.
  ~EnclosingStack() { current_ = current_.frame == own_ ? outer_ : CommtraceStackKey{}; }

  void set(const CallStack& stack) { own_ = (current_ = stack.key_).frame; }

  static CommtraceStackKey& current() {
    thread_local CommtraceStackKey key{};
    return key;
  }

 private:
  CommtraceStackKey& current_ = current();
  const CommtraceStackKey outer_ = current_;
  void* own_ = outer_.frame;
};

// Whose code a frame runs. Frames beyond a boundary, such as the caller of backward(), are left out.
enum class CodeOwner { User, Torch, Standard, Boundary };

// All are keyed on code addresses and offsets. Python keeps that code alive until it is told to forget it.
struct Stacks {
  FlatMap<uint64_t, StackInfo> known;  // guarded by the tracer's lock

  // The parts of stacks, guarded by the GIL. With them, most new stacks need no Python, which takes hundreds
  // of microseconds to read one.
  std::unordered_map<uint64_t, CodeOwner> owners;
  std::unordered_map<uint64_t, int> lineNumbers;
  std::unordered_map<uint64_t, StackInfo> byLibraryKey;
  std::unordered_map<uint64_t, SourceLine> lines;
  std::unordered_map<int, std::vector<LocalSlot>> refinerVariables;
};

}  // namespace commtrace
