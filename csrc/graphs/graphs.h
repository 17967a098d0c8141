// The CUDA graphs that were captured in this session, by CUDA's handles. Guarded by the tracer's lock.
#pragma once

#include <c10/core/Stream.h>

#include <unordered_map>

#include "graphs/graph.h"
#include "session/session.h"

namespace commtrace {

class Graphs {
 public:
  bool anyCapturing() const { return !capturing_.empty(); }
  // The one that this thread's current stream is being captured into, or null.
  std::shared_ptr<Graph> current(const Lock&) const { return anyCapturing() ? findCurrent() : nullptr; }
  // Null unless its capture was seen to begin, and has not ended.
  std::shared_ptr<Graph> capturing(const Lock&, void* handle) const;
  // Null unless its capture was seen.
  std::shared_ptr<Graph> ofInstance(const Lock&, void* instance) const;

  void captureBegan(const Lock&, void* handle, const c10::Stream& origin);
  // `handle` is null if the capture failed.
  void captureEnded(const Lock&, Definitions& definitions, void* handle, void* origin);
  void instantiated(const Lock&, void* instance, void* handle);
  void graphDestroyed(const Lock&, void* handle) { captured_.erase(handle); }
  void instanceDestroyed(const Lock&, void* instance) { instances_.erase(instance); }

 private:
  struct Capture {
    void* handle;
    c10::Stream origin;
    std::shared_ptr<Graph> graph;
  };

  COMMTRACE_RARE std::shared_ptr<Graph> findCurrent() const;

  std::vector<Capture> capturing_;
  std::unordered_map<void*, std::shared_ptr<Graph>> captured_, instances_;
};

// Ends a step in each trace, or in a capture at each replay. `optimizer` is the weak reference of the one
// that has stepped, or null for commtrace.step().
COMMTRACE_APART void endStep(const Lock& lock, Session& session, const PyObject* optimizer);
// The step that `optimizer` ended last ends only now. A captured step keeps its first end.
void extendStep(const Lock& lock, Session& session, const PyObject* optimizer);

}  // namespace commtrace
