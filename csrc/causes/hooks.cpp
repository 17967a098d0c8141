#include "causes/hooks.h"

#include <torch/csrc/autograd/graph_task.h>

#include "causes/cause.h"
#include "causes/cause_tables.h"
#include "causes/rare_events.h"
#include "causes/spmd_transition.h"
#include "graphs/graphs.h"
#include "python/tensors.h"
#include "session/session.h"

namespace commtrace {
namespace {

vectorcallfunc plainCall = nullptr;

Scope nestedScope(const Scope* enclosing, Scope::Kind kind, const Session& session, int graphTask) {
  Scope scope = enclosing ? *enclosing : Scope{};
  scope.kind = kind;
  scope.session = session.serial;
  scope.graphTask = graphTask;
  return scope;
}

// Keeps a scope on this thread's stack until the hooked call returns.
class ScopeHolder {
 public:
  explicit ScopeHolder(Session& session) : session_(session) {}
  ScopeHolder(const ScopeHolder&) = delete;

  ~ScopeHolder() {
    if (!depth_) {
      return;
    }
    auto& scopes = threadScopes();
    while (scopes.size() > *depth_) {
      scopes.pop_back();
    }
    const Lock lock;
    span_.end(lock, session_);
    const Scope* enclosing = innermostScope(session_, graphTask_);
    session_.part<CauseTables>().nodeOrigins.enter(lock, enclosing ? enclosing->origin : Origin());
  }

  void finished() {}

 protected:
  void push(const Lock& lock, const Scope& scope) {
    depth_ = threadScopes().size();
    graphTask_ = scope.graphTask;
    threadScopes().push_back(scope);
    session_.part<CauseTables>().nodeOrigins.enter(lock, scope.origin);
  }

  bool hasScope() const { return depth_.has_value(); }

  Session& session_;
  Span span_;  // ends with the scope at the latest

 private:
  std::optional<size_t> depth_;
  int graphTask_ = -1;
};

struct Fetch {
  explicit Fetch(Session& session) : session(session) { ++depth; }
  Fetch(const Fetch&) = delete;
  ~Fetch() {
    --depth;
    span.end(Lock(), session);
  }

  void started(PyObject*) {
    if (depth == 1) {
      span.begin(session, format::SpanKind::Data);
    }
  }
  void finished() {}

  Session& session;
  Span span;
  static inline thread_local int depth = 0;
};

struct ModuleCall : ScopeHolder {
  using ScopeHolder::ScopeHolder;

  COMMTRACE_HOT void started(PyObject* module) {
    const CallStack stack(session_);
    enclosing.set(stack);
    const int graphTask = stack.node().graphTask;
    const Scope scope =
        nestedScope(innermostScope(session_, graphTask), Scope::Kind::Module, session_, graphTask);
    if (!enter(module, stack.info(), scope, false)) {
      locateAndEnter(module, stack, scope);
    }
    // A module that runs again in backward, or that transforms a sample, is part of that.
    if (scope.module == nullptr && graphTask < 0 && hasScope() && Fetch::depth == 0) [[unlikely]] {
      span_.begin(session_, format::SpanKind::Forward, threadScopes().back().origin.module);
    }
  }

  COMMTRACE_RARE void locateAndEnter(PyObject* module, const CallStack& stack, const Scope& scope) {
    const py::list methodOwners = scope.module ? py::list() : CallStack::firstArguments();
    session_.describer.tell("module", py::handle(module), py::handle(scope.module ? scope.module : Py_None),
                            methodOwners);
    enter(module, stack.info(), scope, true);
  }

  // False if Python must first say where the module stands under the current root.
  bool enter(PyObject* module, const StackInfo& stack, Scope scope, bool located) {
    const Lock lock;
    ModuleInfo* info = session_.part<CauseTables>().modules.find(lock, module);
    if (info != nullptr && info->root == 0) {
      return true;
    }
    if (info == nullptr || (scope.module ? info->root != scope.root && !located : info->path == 0)) {
      return false;
    }
    const Id path = info->path != 0 ? info->path : scope.origin.module;
    if (scope.graphTask < 0) {
      info->lastCallSite = stack.stack;
      info->bucketsReduced = 0;
    }
    scope.origin = {path, stack.stack != 0 ? stack.stack : info->lastCallSite,
                    stack.inCheckpoint ? scope.origin.moduleOutsideCheckpoint : path};
    scope.module = module;
    scope.root = info->root;
    push(lock, scope);
    return true;
  }

  EnclosingStack enclosing;
};

struct Priming {
  explicit Priming(Session&) { ++depth; }
  Priming(const Priming&) = delete;
  ~Priming() { --depth; }

  void started(PyObject*) {}
  void finished() {}

  static inline thread_local int depth = 0;
};

struct OptimizerStep : ScopeHolder {
  using ScopeHolder::ScopeHolder;

  COMMTRACE_APART void started(PyObject* optimizer) {
    // One that wraps another, or calls super().step(), is still one step.
    if (std::ranges::count(threadScopes(), Scope::Kind::Optimizer, &Scope::kind) == 0 &&
        Priming::depth == 0) {
      weak = py::reinterpret_steal<py::object>(weakReferenceOrNull(optimizer));
      stepping = optimizer;
      span_.begin(session_, format::SpanKind::Optimizer);
    }
    const RunningNode node;
    const Lock lock;
    const Scope* enclosing = innermostScope(session_, node.graphTask);
    Scope scope = nestedScope(enclosing, Scope::Kind::Optimizer, session_, node.graphTask);
    if (enclosing == nullptr) {
      scope.origin = originOfNode(lock, session_, node);
    }
    push(lock, scope);
    if (weak) {
      for (const auto& recording : session_.recordings) {
        recording->optimizerStarted(lock, weak.ptr());
      }
    }
  }

  COMMTRACE_APART void finished() {
    if (!weak) {
      return;
    }
    const bool continues = session_.part<CauseTables>().optimizerParts.continuesStep(stepping, weak.ptr());
    const Lock lock;
    span_.end(lock, session_);
    if (continues) {
      return extendStep(lock, session_, weak.ptr());
    }
    endStep(lock, session_, weak.ptr());
    // One that runs inside backward must not cut the graph that is still being walked.
    if (torch::autograd::get_current_graph_task_id() < 0) {
      session_.part<CauseTables>().nodeOrigins.stepEnded(lock);
    }
  }

  py::object weak;
  PyObject* stepping = nullptr;
};

struct Recompute : ScopeHolder {
  using ScopeHolder::ScopeHolder;

  COMMTRACE_APART void started(PyObject*) {
    const RunningNode node;
    const Lock lock;
    Scope scope = nestedScope(nullptr, Scope::Kind::Recompute, session_, node.graphTask);
    scope.origin = originOfNode(lock, session_, node);
    push(lock, scope);
  }
};

struct NodeForward {
  // Function.apply has just made the node.
  COMMTRACE_HOT void started(PyObject*) {
    const CallStack stack(session);
    const auto refinement = refine(session, stack);
    findCause(Lock(), session, stack, refinement.get(), /*madeNode=*/true);
  }
  void finished() {}

  Session& session;
};

struct MeshInit {
  void started(PyObject* self) { mesh = self; }
  void finished() { session.describer.tell("mesh_created", mesh); }

  Session& session;
  py::handle mesh{};
};

struct GradientReduction {
  void started(PyObject* parameters) { noteReducedParameters(session, parameters); }
  void finished() {}

  Session& session;
};

template <class Handler>
COMMTRACE_HOT PyObject* hookedCall(PyObject* function, PyObject* const* arguments, size_t count,
                                   PyObject* keywords) {
  const auto session = Session::currentUnderGil();
  if (!session || PyVectorcall_NARGS(count) == 0) [[unlikely]] {
    return plainCall(function, arguments, count, keywords);
  }
  try {
    Handler handler{*session};
    session->guard([&] { handler.started(arguments[0]); });
    // Plain pointers: Python ends a daemon thread by unwinding it without the GIL.
    PyObject* result = plainCall(function, arguments, count, keywords);
    if (result != nullptr) {
      auto held = py::reinterpret_steal<py::object>(result);
      session->guard([&] { handler.finished(); });
      held.release();
    }
    return result;
  } catch (py::error_already_set& interrupt) {
    return raiseInPython(interrupt);
  }
}

// A node can only run if an input requires a gradient.
COMMTRACE_HOT PyObject* hookedForward(PyObject* function, PyObject* const* arguments, size_t count,
                                      PyObject* keywords) {
  const vectorcallfunc call =
      anyRequiresGrad(arguments, PyVectorcall_NARGS(count)) ? hookedCall<NodeForward> : plainCall;
  return call(function, arguments, count, keywords);
}

PyObject* hookedTransition(PyObject* function, PyObject* const* arguments, size_t count, PyObject* keywords) {
  return callSpmdTransition(plainCall, function, arguments, count, keywords);
}

PyObject* hookedCreation(PyObject* function, PyObject* const* arguments, size_t count, PyObject* keywords) {
  return callGroupCreation(plainCall, function, arguments, count, keywords);
}

PyObject* hookedSelfTest(PyObject*, PyObject* const*, size_t, PyObject*) { Py_RETURN_TRUE; }

void setCall(py::handle function, vectorcallfunc call) {
  auto* object = reinterpret_cast<PyFunctionObject*>(function.ptr());
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(object, call);
#else
  object->vectorcall = call;
#endif
}

}  // namespace

void hookFunction(py::handle function, Hook hook) {
  if (!PyFunction_Check(function.ptr())) {
    throw py::type_error("cannot follow " + py::repr(function).cast<std::string>() +
                         ": not a Python function");
  }
  if (plainCall == nullptr) {
    plainCall = PyVectorcall_Function(function.ptr());
  }
  constexpr vectorcallfunc kCalls[] = {
      hookedCall<ModuleCall>, hookedCall<OptimizerStep>,     hookedCall<Priming>, hookedCall<Recompute>,
      hookedForward,          hookedCall<MeshInit>,          hookedTransition,    hookedCall<Fetch>,
      hookedCreation,         hookedCall<GradientReduction>, hookedSelfTest};
  setCall(function, kCalls[static_cast<size_t>(hook)]);
}

void unhookFunction(py::handle function) { setCall(function, plainCall); }

}  // namespace commtrace
