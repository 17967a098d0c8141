// Works out the cause columns of a call: module, phase, source line and autograd node.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "causes/layouts.h"
#include "causes/node_origins.h"
#include "causes/stacks.h"

namespace commtrace {

// A module's call, an optimizer's step or a recomputation that this thread is in.
struct Scope {
  enum class Kind { Module, Optimizer, Recompute };

  Kind kind;
  uint64_t session;
  int graphTask;  // the backward pass that it began in, or -1
  Origin origin;
  PyObject* module = nullptr;
  uint64_t root = 0;
};

// Outermost first.
std::vector<Scope>& threadScopes();
// Null unless it began in this session, and in that backward pass, or with -1 outside any.
const Scope* innermostScope(const Session& session, int graphTask);

// Where in the forward code the node was made.
Origin originOfNode(const Lock& lock, Session& session, const RunningNode& node);

// The numbers in a cause's detail, and -1 for those that it lacks.
struct DetailNumbers {
  int32_t bucket = -1;
  int32_t stage = -1;
  int32_t microbatch = -1;
};

// What Python adds from the values on the stack, for FSDP, pipelines, compiled code and the like. A field
// that is left null changes nothing.
struct Refinement {
  Id cause = 0;
  Id detail = 0;
  DetailNumbers numbers;
  Id phase = 0;
  Id stack = 0;
  Id module = 0;
  const void* moduleObject = nullptr;  // once met, gives the module and, in backward, its call site
  std::shared_ptr<Mesh> mesh;
  // A redistribution that the compiler has inlined. Its collectives share a key, and the first `begins` it.
  std::shared_ptr<Layout> layout;
  std::optional<std::vector<int64_t>> shape;
  int64_t key = 0;
  bool begins = true;
};

std::shared_ptr<Refinement> refine(Session& session, const CallStack& stack);

struct Cause {
  Origin origin;
  Id phase = 0;
  Id node = 0;
  Id cause = 0;
  Id detail = 0;
  DetailNumbers numbers;
  bool afterOptimizer = false;

  COMMTRACE_HOT Id context(const Lock& lock, Session& session) const;
};

// Where the call belongs to the autograd node that this thread made last, that node's backward will point to
// the call's own line. `madeNode` says that it does, for a caller that knows more than the stack shows.
COMMTRACE_HOT Cause findCause(const Lock& lock, Session& session, const CallStack& stack,
                              const Refinement* refinement = nullptr, bool madeNode = false);

uint32_t nativeThreadId();

}  // namespace commtrace
