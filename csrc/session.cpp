#include "session.h"

#include <pthread.h>

#include <thread>

#include "collectives/traced_work.h"

namespace commtrace {
namespace {

uint64_t sessionsMade = 0;

}  // namespace

constinit Session::Held Session::held_;

Session::Session(py::object pythonDescriber) : serial(++sessionsMade) {
  handleForks();
  describer.attach(std::move(pythonDescriber));
  const Lock lock;
  const auto name = [&](const char* text) { return definitions.string(lock, text); };
  phases = {name("forward"), name("backward"), name("recompute"), name("optimizer"), name("other")};
}

// A forked worker inherits the kernels and the parent's mappings, and must write to neither.
void Session::handleForks() {
  const auto inChild = [] {
    active_ = false;
    if (held_.session) {
      for (const auto& recording : held_.session->recordings) {
        recording->journal.file()->writable = false;
      }
    }
    std::construct_at(&held_.session);
    Lock::release();
  };
  [[maybe_unused]] static const int once = pthread_atfork(Lock::acquire, Lock::release, inChild);
}

std::shared_ptr<Recording> Session::open(int descriptor, JournalOptions options, bool isObserved) {
  auto recording = std::make_shared<Recording>(descriptor, std::move(options), isObserved);
  recording->heartbeat.emplace(recording->journal);
  const Lock lock;
  definitions.supply(lock, recording->journal);
  recordings.push_back(recording);
  ++tracesOpened;
  observed = observed || isObserved;
  held_.session = shared_from_this();
  active_ = true;
  return recording;
}

// A thread that waits on a future wakes just before the future's callbacks run. Without this pause, the last
// call before the end of a trace could stay pending.
void Session::settle(bool awaitDevices) {
  const int64_t deadline = now() + 20'000'000;
  while (*awaitedFutures > 0 && now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  // The host runs ahead of a device, and a job need not wait for its last calls.
  constexpr int64_t kPatience = 2'000'000'000;
  for (const auto& device : devices.all()) {
    device->catchUp(awaitDevices ? kPatience : 0);
  }
}

void Session::close(const std::shared_ptr<Recording>& recording, format::State state,
                    const std::string& message) {
  {
    const py::gil_scoped_release released;
    // An observed trace ends in the middle of a job, which must not be held up.
    settle(/*awaitDevices=*/state == format::State::Closed && !recording->observed);
    recording->heartbeat.reset();
  }
  bool last = false;
  {
    const Lock lock;
    // After an exception, the job may only not have come to its waits.
    if (state == format::State::Closed) {
      abandonUnusedWorks(lock, *recording);
    }
    recording->journal.end(state, message);
    recording->releasePython();
    definitions.forget(lock, recording->journal);
    std::erase(recordings, recording);
    observed = std::ranges::any_of(recordings, &Recording::observed);
    last = recordings.empty();
    if (last) {
      active_ = false;
      held_.session.reset();
      modules.releasePython(lock);
      meshRefinements.clear();
    }
  }
  if (last) {
    layouts.releasePython();
    describer.detach();
  }
  const py::gil_scoped_release released;
  recording->journal.file()->flushIfRemote();
  if (last) {
    for (const auto& device : devices.all()) {
      device->stop();
    }
  }
}

void Session::endStep(const Lock& lock, const PyObject* optimizer) {
  if (const auto graph = graphs.current(lock)) {
    return graph->stepEnds.push_back(optimizer);
  }
  for (const auto& recording : recordings) {
    optimizer ? recording->optimizerFinished(lock, optimizer) : recording->explicitStep(lock);
  }
}

void Session::note(std::string_view text) {
  const Lock lock;
  for (const auto& recording : recordings) {
    recording->note(lock, text);
  }
}

void Session::stop(std::string_view reason) {
  const Lock lock;
  for (const auto& recording : recordings) {
    recording->journal.stop(reason.substr(0, reason.find('\n')));
  }
}

}  // namespace commtrace
