#include "causes/cause.h"

#include <sys/syscall.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include "session.h"

namespace commtrace {
namespace {

Origin originOf(const ModuleInfo* module) {
  return module ? Origin{module->path, module->lastCallSite, module->path} : Origin();
}

Id orElse(Id first, Id second) { return first != 0 ? first : second; }

Cause causeInBackward(const Lock& lock, Session& session, const CallStack& stack, const Scope* scope) {
  const StackInfo& info = stack.info();
  Cause cause;
  cause.node = stack.node().exists ? session.definitions.string(lock, stack.node().name) : 0;
  cause.origin = scope ? scope->origin : originOfNode(lock, session, stack.node());
  if (scope == nullptr && !info.recomputing && !info.inOptimizer) {
    cause.phase = session.phases.backward;
    cause.origin.stack = orElse(cause.origin.stack, info.stack);
    return cause;
  }
  // The user's code is running again, so its own frames say more than the node does.
  const bool optimizing = scope ? scope->kind == Scope::Kind::Optimizer : !info.recomputing;
  cause.phase = optimizing ? session.phases.optimizer : session.phases.recompute;
  cause.origin.stack = orElse(info.stack, cause.origin.stack);
  if (scope == nullptr && info.recomputing) {
    cause.origin.module = cause.origin.moduleOutsideCheckpoint;
  }
  return cause;
}

Cause causeOutsideBackward(const Session& session, const StackInfo& info, const Scope* scope) {
  Cause cause;
  cause.origin = scope ? scope->origin : Origin();
  cause.origin.stack = info.stack;
  if (scope != nullptr && scope->kind == Scope::Kind::Module) {
    cause.phase = session.phases.forward;
  } else {
    cause.phase = scope || info.inOptimizer ? session.phases.optimizer : session.phases.other;
  }
  return cause;
}

void applyRefinement(const Lock& lock, Session& session, const Refinement& refinement, Cause& cause) {
  if (const ModuleInfo* module = session.modules.peek(lock, refinement.moduleObject)) {
    cause.origin.module = module->path;
    if (cause.phase == session.phases.backward) {
      cause.origin.stack = orElse(module->lastCallSite, cause.origin.stack);
    }
  }
  cause.origin.module = orElse(refinement.module, cause.origin.module);
  cause.origin.stack = orElse(refinement.stack, cause.origin.stack);
  cause.phase = orElse(refinement.phase, cause.phase);
  cause.cause = orElse(refinement.cause, cause.cause);
  cause.detail = orElse(refinement.detail, cause.detail);
}

}  // namespace

std::vector<Scope>& threadScopes() {
  thread_local std::vector<Scope> scopes;
  return scopes;
}

const Scope* innermostScope(const Session& session) {
  const auto& scopes = threadScopes();
  const bool current = !scopes.empty() && scopes.back().session == session.serial &&
                       scopes.back().graphTask == torch::autograd::get_current_graph_task_id();
  return current ? &scopes.back() : nullptr;
}

Origin originOfNode(const Lock& lock, Session& session, const RunningNode& node) {
  if (node.parameter != nullptr) {
    const ModuleInfo* owner = session.modules.ownerOf(lock, node.parameter);
    Origin origin = originOf(owner);
    // A module that the compiler has inlined is never called.
    if (owner != nullptr && origin.stack == 0) {
      origin.stack = originOf(session.modules.peek(lock, owner->dataParallel)).stack;
    }
    return origin;
  }
  return node.exists ? session.timelines.find(lock, node.thread, node.sequence) : Origin();
}

std::shared_ptr<Refinement> refine(Session& session, const CallStack& stack) {
  if (stack.info().refiner < 0) {
    return nullptr;
  }
  const auto question = [&](py::handle describer) {
    py::list values;
    for (const Probe probe : stack.info().refinerProbes) {
      PyObject* value = stack.local(probe);
      values.append(py::handle(value ? value : Py_None));
    }
    return describer.attr("refine")(stack.info().refiner, values).cast<std::shared_ptr<Refinement>>();
  };
  return session.describer.ask(question).value_or(nullptr);
}

Id Cause::context(const Lock& lock, Session& session) const {
  const std::array<int64_t, 6> row{origin.module, origin.stack, phase, node, cause, detail};
  if (lastContext->key != row) {
    *lastContext = {row, session.definitions.intern(lock, format::Definition::Context, bytesOf(row))};
  }
  return lastContext->value;
}

Cause findCause(const Lock& lock, Session& session, const CallStack& stack, const Refinement* refinement) {
  const StackInfo& info = stack.info();
  const Scope* scope = innermostScope(session);
  Cause cause = stack.node().inBackward() ? causeInBackward(lock, session, stack, scope)
                                          : causeOutsideBackward(session, info, scope);
  cause.lastContext = &info.lastContext;
  cause.cause = info.cause;
  cause.detail = info.detail;
  cause.afterOptimizer = stack.local(info.optimizerResult) != nullptr;
  if (refinement != nullptr) {
    applyRefinement(lock, session, *refinement, cause);
  }
  return cause;
}

void explainNativeCaller(const Lock& lock, Session& session, const RunningNode& node, Cause& cause,
                         bool reducesGradients) {
  // In a static graph's first step, DDP reduces every bucket from a callback, after the last node.
  if (node.inBackward() && !node.exists) {
    cause.cause = session.definitions.string(lock, "ddp");
    cause.detail = session.definitions.string(lock, "static graph");
    return;
  }
  // DDP's reducer is the one piece of C++ that communicates from a gradient's accumulator.
  cause.cause = session.definitions.string(lock, node.parameter ? "ddp" : "user");
  if (node.parameter == nullptr) {
    return;
  }
  const ModuleInfo* owner = session.modules.ownerOf(lock, node.parameter);
  ModuleInfo* wrapper = owner ? session.modules.peek(lock, owner->dataParallel) : nullptr;
  if (!reducesGradients) {
    cause.detail = session.definitions.string(lock, "unused parameters");
  } else if (wrapper != nullptr) {
    // The reducer always launches its buckets in order.
    cause.detail = session.definitions.string(lock, "bucket " + std::to_string(wrapper->bucketsReduced++));
  }
}

uint32_t nativeThreadId() {
  // Keyed on the process too, because a forked child inherits the forking thread's variables.
  static std::atomic<int> forks{0};
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  thread_local int forksSeen = -1;
  thread_local uint32_t id = 0;
  if (forksSeen != forks) {
    forksSeen = forks;
    id = static_cast<uint32_t>(syscall(SYS_gettid));
  }
  return id;
}

}  // namespace commtrace
