#include "graphs/graphs.h"

#include "device/cuda.h"

namespace commtrace {

std::shared_ptr<Graph> Graphs::findCurrent() const {
  for (const Capture& capture : capturing_) {
    if (cuda::graphCapturing(cuda::currentStream(capture.origin.device())) == capture.handle) {
      return capture.graph;
    }
  }
  return nullptr;
}

std::shared_ptr<Graph> Graphs::capturing(const Lock&, void* handle) const {
  const auto found = std::ranges::find(capturing_, handle, &Capture::handle);
  return found != capturing_.end() ? found->graph : nullptr;
}

std::shared_ptr<Graph> Graphs::ofInstance(const Lock&, void* instance) const {
  const auto* found = valueOf(instances_, instance);
  return found ? *found : nullptr;
}

void Graphs::captureBegan(const Lock&, void* handle, const c10::Stream& origin) {
  capturing_.push_back({handle, origin, std::make_shared<Graph>(/*canBeReplayed=*/true)});
}

void Graphs::captureEnded(const Lock& lock, Definitions& definitions, void* handle, void* origin) {
  const auto found = std::ranges::find(capturing_, origin,
                                       [](const Capture& capture) { return cuda::handleOf(capture.origin); });
  if (found == capturing_.end()) {
    return;
  }
  if (handle != nullptr) {
    found->graph->finish(lock, definitions);
    captured_[handle] = found->graph;
  }
  capturing_.erase(found);
}

void Graphs::instantiated(const Lock&, void* instance, void* handle) {
  if (const auto* graph = valueOf(captured_, handle)) {
    instances_[instance] = *graph;
  }
}

void endStep(const Lock& lock, Session& session, const PyObject* optimizer) {
  if (const auto graph = session.part<Graphs>().current(lock)) {
    return graph->stepEnds.push_back(optimizer);
  }
  for (const auto& recording : session.recordings) {
    optimizer ? recording->optimizerFinished(lock, optimizer) : recording->explicitStep(lock);
  }
}

void extendStep(const Lock& lock, Session& session, const PyObject* optimizer) {
  if (session.part<Graphs>().current(lock)) {
    return;
  }
  for (const auto& recording : session.recordings) {
    recording->optimizerContinued(lock, optimizer);
  }
}

}  // namespace commtrace
