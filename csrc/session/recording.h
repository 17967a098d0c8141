// One open trace: its journal, and the counts that begin with it.
#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "base/clock.h"
#include "journal/definitions.h"
#include "journal/heartbeat.h"
#include "python/weak_map.h"

namespace commtrace {

// The next `seq` of each kind in one group.
struct SeqCounters {
  static int64_t keyOf(bool isSend, int64_t peer) { return isSend ? peer : ~peer; }

  int64_t collectives = 0;
  std::unordered_map<int64_t, int64_t> messages;
};

class Recording {
 public:
  Recording(int descriptor, JournalOptions options, bool observed)
      : journal(descriptor, std::move(options)), observed(observed), stepStart_(now()), start_(stepStart_) {}

  // Fills in a record's step. `afterOptimizer` is for step post-hooks, which belong to the step just counted.
  template <class Record>
  void stamp(const Lock&, Record& record, bool afterOptimizer) const {
    record.step = step_ - (afterOptimizer && justCounted_);
    record.flags |= explicitSteps_ ? uint32_t{format::kExplicitStep} : 0;
  }

  // Both need the GIL. `optimizer` is a weak reference.
  void optimizerStarted(const Lock&, PyObject* optimizer);
  void releasePython();

  void optimizerFinished(const Lock&, const PyObject* optimizer);
  void optimizerContinued(const Lock&, const PyObject* optimizer);
  void explicitStep(const Lock&);

  void addSpan(const Lock& lock, format::Span span);
  // `fields` is a JSON object.
  void addEvent(const Lock& lock, uint32_t thread, const std::string& subject, std::string_view fields);

  // Notes the backend's own count, unless this trace has met the group before.
  SeqCounters& startGroup(Id group, int64_t backendSequence);
  // Says once what could not be traced.
  void note(const Lock&, std::string_view text);

  Journal journal;
  const bool observed;
  std::optional<Heartbeat> heartbeat;
  FlatMap<Id, SeqCounters> counters;
  // What the names of custom collectives and their groups have taken of the journal.
  uint64_t sizeOfNames = 0;
  // Rows that replays stand for. A record's id in the tables is raised by those before it.
  std::atomic<int64_t> replayedCollectives{0}, replayedRedistributions{0};

 private:
  void endStepOf(const PyObject* optimizer);
  void endStep();

  uint32_t step_ = 0;
  int64_t stepStart_, lastStepStart_ = 0;
  const int64_t start_;
  uint64_t progressAtLastSpan_ = 0;
  uint32_t spansSinceProgress_ = 0;
  bool explicitSteps_ = false;
  bool justCounted_ = false;
  PyObject* countedOptimizer_ = nullptr;
  PyObject* lastStarted_ = nullptr;          // held, so that its next step has the same reference
  const PyObject* lastOptimizer_ = nullptr;  // only compared
  bool countedStepsAlone_ = false;           // no other optimizer came between its last two steps
  std::set<std::string, std::less<>> notes_;
};

// One event's record in each of the traces that were open.
template <class Record>
struct Row {
  std::shared_ptr<Recording> recording;
  Slot<Record> slot;
};
template <class Record>
using Rows = c10::SmallVector<Row<Record>, 1>;

// The first end stands. The caller holds the tracer's lock.
template <class Record>
void failPending(const Row<Record>& row, format::Attachment kind, std::string_view error) {
  bool first = false;
  row.slot.update([&](Record& record) {
    first = record.status == format::Status::Pending;
    if (first) {
      record.done = now();
      format::publish(record.status, format::Status::Failed);
    }
  });
  if (first) {
    row.recording->journal.attach(kind, row.slot.id,
                                  error.substr(0, std::min<size_t>(error.find('\n'), 500)));
  }
}

}  // namespace commtrace
