#include "replays/graph_hooks.h"

#include "graphs/graphs.h"
#include "replays/replay.h"
#include "session/session.h"

namespace commtrace {
namespace {

template <class Work>
void inSession(Work&& work) {
  if (const auto session = Session::current()) {
    session->guard([&] { work(*session); });
  }
}

void hookCapture(const Imports& imports) {
  static int (*begin)(void*, int);
  const auto began = +[](void* handle, int mode) {
    const int status = begin(handle, mode);
    inSession([&](Session& session) {
      const auto stream = cuda::streamOf(withIndex(c10::kCUDA), handle);
      if (void* graph = status == 0 ? cuda::graphCapturing(stream).value_or(nullptr) : nullptr) {
        session.part<Graphs>().captureBegan(Lock(), graph, stream);
      }
    });
    return status;
  };
  static int (*end)(void*, void**);
  const auto ended = +[](void* stream, void** graph) {
    const int status = end(stream, graph);
    inSession([&](Session& session) {
      session.part<Graphs>().captureEnded(Lock(), session.definitions,
                                          status == 0 && graph ? *graph : nullptr, stream);
    });
    return status;
  };
  if (imports.redirect("cudaStreamEndCapture", end, ended)) {
    imports.redirect("cudaStreamBeginCapture", begin, began);
  }
}

// From CUDA 12, both functions that instantiate take the same arguments.
template <bool WithFlags>
void hookInstantiate(const Imports& imports) {
  static int (*original)(void**, void*, unsigned long long);
  const auto hook = +[](void** instance, void* graph, unsigned long long flags) {
    const int status = original(instance, graph, flags);
    if (status == 0) {
      inSession([&](Session& session) { session.part<Graphs>().instantiated(Lock(), *instance, graph); });
    }
    return status;
  };
  imports.redirect(WithFlags ? "cudaGraphInstantiateWithFlags" : "cudaGraphInstantiate", original, hook);
}

template <void (Graphs::*destroyed)(const Lock&, void*)>
void hookDestroy(const Imports& imports, const char* name) {
  static int (*original)(void*);
  const auto hook = +[](void* handle) {
    inSession([&](Session& session) { (session.part<Graphs>().*destroyed)(Lock(), handle); });
    return original(handle);
  };
  imports.redirect(name, original, hook);
}

void hookLaunch(const Imports& imports) {
  static int (*original)(void*, void*);
  const auto hook = +[](void* instance, void* stream) {
    std::shared_ptr<Graph> graph;
    std::shared_ptr<Replay> replay;
    inSession([&](Session& session) {
      graph = session.part<Graphs>().ofInstance(Lock(), instance);
      if (!graph) {
        session.note(
            "A CUDA graph that was captured before tracing began was replayed. Any collectives in it are "
            "missing; start the trace before the capture.");
      } else if (graph->id() != 0) {
        replay = std::make_shared<Replay>(session, graph, stream);
      }
    });
    const int status = original(instance, stream);
    inSession([&](Session& session) {
      if (replay) {
        replay->launched(status);
      }
      for (const PyObject* optimizer : graph ? graph->stepEnds : std::vector<const PyObject*>()) {
        endStep(Lock(), session, optimizer);
      }
    });
    return status;
  };
  imports.redirect("cudaGraphLaunch", original, hook);
}

}  // namespace

void hookGraphs(const Imports& torchCuda) {
  hookLaunch(torchCuda);
  hookDestroy<&Graphs::graphDestroyed>(torchCuda, "cudaGraphDestroy");
  hookDestroy<&Graphs::instanceDestroyed>(torchCuda, "cudaGraphExecDestroy");
  hookInstantiate<false>(torchCuda);
  hookInstantiate<true>(torchCuda);
  hookCapture(torchCuda);
}

}  // namespace commtrace
