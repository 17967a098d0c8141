// One open trace: its journal, and the counts that begin with it.
#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <unordered_map>

#include "clock.h"
#include "journal/definitions.h"
#include "journal/heartbeat.h"
#include "python/weak_map.h"

namespace commtrace {

// The next `seq` of each kind in one group.
struct SeqCounters {
  int64_t collectives = 0;
  std::unordered_map<int64_t, int64_t> messages;  // sends by the peer, and receives by its complement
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

  // All three need the GIL. `optimizer` is a weak reference.
  void optimizerStarted(const Lock&, PyObject* optimizer);
  void optimizerFinished(const Lock&, PyObject* optimizer);
  void releasePython();

  void explicitStep(const Lock&);

  Journal journal;
  const bool observed;
  std::optional<Heartbeat> heartbeat;
  FlatMap<Id, SeqCounters> counters;

 private:
  void endStep();

  uint32_t step_ = 0;
  int64_t stepStart_;
  const int64_t start_;
  bool explicitSteps_ = false;
  bool justCounted_ = false;
  PyObject* countedOptimizer_ = nullptr;
};

// One event's record in each of the traces that were open.
template <class Record>
struct Row {
  std::shared_ptr<Recording> recording;
  Slot<Record> slot;
};
template <class Record>
using Rows = c10::SmallVector<Row<Record>, 1>;

}  // namespace commtrace
