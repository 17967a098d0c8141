#include "causes/cause.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "causes/cause_tables.h"
#include "session/session.h"

namespace commtrace {
namespace {

Origin originOf(const ModuleInfo* module) {
  return module ? Origin{module->path, module->lastCallSite, module->path} : Origin();
}

Id orElse(Id first, Id second) { return first != 0 ? first : second; }

COMMTRACE_HOT Cause causeInBackward(const Lock& lock, Session& session, const CallStack& stack,
                                    const Scope* scope) {
  const StackInfo& info = stack.info();
  Cause cause;
  cause.node = stack.node().exists ? session.definitions.string(lock, stack.node().name) : 0;
  cause.origin = scope ? scope->origin : originOfNode(lock, session, stack.node());
  if (scope == nullptr && !info.recomputing && !info.inOptimizer) {
    cause.phase = session.part<CauseTables>().phases.backward;
    cause.origin.stack = orElse(cause.origin.stack, info.stack);
    return cause;
  }
  // The user's code is running again, so its own frames say more than the node does.
  const bool optimizing = scope ? scope->kind == Scope::Kind::Optimizer : !info.recomputing;
  cause.phase = optimizing ? session.part<CauseTables>().phases.optimizer
                           : session.part<CauseTables>().phases.recompute;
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
    cause.phase = session.part<CauseTables>().phases.forward;
  } else {
    cause.phase = scope || info.inOptimizer ? session.part<CauseTables>().phases.optimizer
                                            : session.part<CauseTables>().phases.other;
  }
  return cause;
}

COMMTRACE_APART void applyRefinement(const Lock& lock, Session& session, const Refinement& refinement,
                                     Cause& cause) {
  cause.origin.module = orElse(refinement.module, cause.origin.module);
  if (const ModuleInfo* module = session.part<CauseTables>().modules.peek(lock, refinement.moduleObject)) {
    cause.origin.module = module->path;
    if (cause.phase == session.part<CauseTables>().phases.backward) {
      cause.origin.stack = orElse(module->lastCallSite, cause.origin.stack);
    }
  }
  cause.origin.stack = orElse(refinement.stack, cause.origin.stack);
  cause.phase = orElse(refinement.phase, cause.phase);
  cause.cause = orElse(refinement.cause, cause.cause);
  cause.detail = orElse(refinement.detail, cause.detail);
  cause.numbers = refinement.numbers;
}

COMMTRACE_APART std::shared_ptr<Refinement> askRefiner(Session& session, const CallStack& stack) {
  PyObject* refined = stack.local(stack.info().refined);
  if (const Lock lock;
      const auto* known = refined ? session.part<CauseTables>().refinementsByObject.find(refined) : nullptr) {
    return *known;
  }
  const auto question = [&](py::handle describer) {
    py::list values;
    for (const LocalSlot variable :
         session.part<CauseTables>().stacks.refinerVariables[stack.info().refiner]) {
      PyObject* value = stack.local(variable);
      values.append(py::handle(value ? value : Py_None));
    }
    auto refinement =
        describer.attr("refine")(stack.info().refiner, values).cast<std::shared_ptr<Refinement>>();
    if (PyObject* weak = refined && refinement ? weakReferenceOrNull(refined) : nullptr) {
      Lock(), session.part<CauseTables>().refinementsByObject.insert(refined, weak, refinement);
    }
    return refinement;
  };
  return session.describer.ask(question).value_or(nullptr);
}

COMMTRACE_RARE Id defineContext(const Lock& lock, Session& session, const Cause& cause,
                                const std::array<uint64_t, 3>& key) {
  const auto [bucket, stage, microbatch] = cause.numbers;
  const std::array<int64_t, 9> row{cause.origin.module, cause.origin.stack, cause.phase, cause.node,
                                   cause.cause,         cause.detail,       bucket,      stage,
                                   microbatch};
  return session.part<CauseTables>().contexts[key] =
             session.definitions.intern(lock, format::Definition::Context, bytesOf(row));
}

thread_local uint32_t ownThreadId = 0;

COMMTRACE_RARE uint32_t learnThreadId() {
  // A forked child inherits the forking thread's variables.
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ownThreadId = 0; });
  return ownThreadId = static_cast<uint32_t>(syscall(SYS_gettid));
}

}  // namespace

std::vector<Scope>& threadScopes() {
  thread_local std::vector<Scope> scopes;
  return scopes;
}

const Scope* innermostScope(const Session& session, int graphTask) {
  const auto& scopes = threadScopes();
  const bool current =
      !scopes.empty() && scopes.back().session == session.serial && scopes.back().graphTask == graphTask;
  return current ? &scopes.back() : nullptr;
}

Origin originOfNode(const Lock& lock, Session& session, const RunningNode& node) {
  if (node.parameter != nullptr) {
    const ModuleInfo* owner = session.part<CauseTables>().modules.ownerOf(lock, node.parameter);
    Origin origin = originOf(owner);
    // A module that the compiler has inlined is never called.
    if (owner != nullptr && origin.stack == 0) {
      origin.stack = originOf(session.part<CauseTables>().modules.peek(lock, owner->dataParallel)).stack;
    }
    return origin;
  }
  return node.exists ? session.part<CauseTables>().nodeOrigins.find(lock, node.thread, node.sequence)
                     : Origin();
}

std::shared_ptr<Refinement> refine(Session& session, const CallStack& stack) {
  if (stack.info().refiner < 0) [[likely]] {
    return nullptr;
  }
  return askRefiner(session, stack);
}

Id Cause::context(const Lock& lock, Session& session) const {
  // The detail's text stands for its numbers.
  const std::array key{wordOf(origin.module, origin.stack), wordOf(phase, node), wordOf(cause, detail)};
  const Id* known = valueOf(session.part<CauseTables>().contexts, key);
  return known ? *known : defineContext(lock, session, *this, key);
}

Cause findCause(const Lock& lock, Session& session, const CallStack& stack, const Refinement* refinement,
                bool madeNode) {
  const StackInfo& info = stack.info();
  const Scope* scope = innermostScope(session, stack.node().graphTask);
  Cause cause = stack.node().inBackward() ? causeInBackward(lock, session, stack, scope)
                                          : causeOutsideBackward(session, info, scope);
  cause.cause = info.cause;
  cause.detail = info.detail;
  cause.afterOptimizer = stack.local(info.optimizerResult) != nullptr;
  if (refinement != nullptr) [[unlikely]] {
    applyRefinement(lock, session, *refinement, cause);
  }
  // A stack does not show whether anything required a gradient, so it is trusted only outside a module, where
  // the node would otherwise have no line at all.
  if (madeNode || (info.madeNode && cause.origin.module == 0)) [[unlikely]] {
    session.part<CauseTables>().nodeOrigins.claimLastNode(lock, cause.origin);
  }
  return cause;
}

uint32_t nativeThreadId() { return ownThreadId != 0 ? ownThreadId : learnThreadId(); }

}  // namespace commtrace
