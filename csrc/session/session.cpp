#include "session/session.h"

#include <pthread.h>

namespace commtrace {
namespace {

uint64_t sessionsMade = 0;

}  // namespace

constinit Session::Held Session::held_;

Session::Session(py::object pythonDescriber)
    : serial(++sessionsMade), inFakeWorld_(py::getattr(pythonDescriber, "in_fake_world").cast<bool>()) {
  handleForks();
  describer.attach(std::move(pythonDescriber));
}

bool Session::recordsMetaTensors() {
  const auto isRunning = [](py::handle python) { return !python.attr("is_compiling")().cast<bool>(); };
  return inFakeWorld_ && describer.ask(isRunning).value_or(false);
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

bool Session::close(const Lock& lock, const std::shared_ptr<Recording>& recording, format::State state,
                    const std::string& message) {
  recording->journal.end(state, message);
  recording->releasePython();
  definitions.forget(lock, recording->journal);
  std::erase(recordings, recording);
  observed = std::ranges::any_of(recordings, &Recording::observed);
  if (recordings.empty()) {
    active_ = false;
    held_.session.reset();
  }
  return recordings.empty();
}

void Session::note(std::string_view text) {
  const Lock lock;
  for (const auto& recording : recordings) {
    recording->note(lock, text);
  }
}

std::string_view Session::admitName(std::string_view name) {
  // With the site or the group that it is for.
  constexpr size_t kSizeOfName = 128;
  const Lock lock;
  if (definitions.knows(lock, format::Definition::String, name)) {
    return name;
  }
  bool fits = true;
  for (const auto& recording : recordings) {
    recording->sizeOfNames += kSizeOfName + name.size();
    fits = fits && recording->sizeOfNames <= recording->journal.options().maxSize / 4;
  }
  if (fits) {
    return name;
  }
  for (const auto& recording : recordings) {
    recording->note(lock,
                    "Custom collectives used more names than the size limit has room for, so later new names "
                    "read 'other'.");
  }
  return "other";
}

void Session::stop(std::string_view reason) {
  const Lock lock;
  for (const auto& recording : recordings) {
    recording->journal.stop(reason.substr(0, reason.find('\n')));
  }
}

}  // namespace commtrace
