// What a CUDA graph holds, as noted during its capture. It changes only then, under the tracer's lock.
#pragma once

#include <c10/util/ArrayRef.h>

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "session/recording.h"

namespace commtrace {

class Graph {
 public:
  // One launch. Its events, either of which may be null, are recorded at each replay.
  struct Span {
    const void* communicator;
    void *start, *end;
    bool exact;
    std::vector<int> calls;
  };

  // Has one count of `seq`.
  struct Channel {
    Id group;
    std::optional<int64_t> messages;  // as in SeqCounters; empty for the group's collectives
    int64_t calls;
  };

  // What a call's record leaves to attachments and counters.
  struct CallDetails {
    int64_t inBytes, outBytes;
    std::optional<std::vector<int64_t>> inSplits, outSplits;
    std::optional<Channel> channel;
    int redistribution;  // a position, or -1
  };

  // Replays are seen only of a graph whose capture was seen to begin.
  explicit Graph(bool canBeReplayed) : canBeReplayed_(canBeReplayed) {}

  bool canBeReplayed() const { return canBeReplayed_; }

  // These two return the position.
  COMMTRACE_RARE int add(const Lock&, const format::Collective& record, const CallDetails& details);
  COMMTRACE_RARE int add(const Lock&, const format::Redistribution& record,
                         std::optional<c10::IntArrayRef> shape);
  void add(const Lock&, Span span) { spans_.push_back(std::move(span)); }
  COMMTRACE_RARE void setOutput(const Lock&, int redistribution, int64_t tensorId);
  void finish(const Lock&, Definitions& definitions);

  // 0 for a graph that has nothing to record.
  Id id() const { return id_; }
  int64_t callCount() const { return callCount_; }
  int64_t redistributionCount() const { return std::ssize(redistributions_); }
  int64_t tensorCount() const { return std::ssize(tensors_); }
  const std::vector<Channel>& channels() const { return channels_; }
  const std::vector<Span>& spans() const { return spans_; }

  // A step that ends in a capture ends at each replay instead. Null stands for commtrace.step(), and any
  // other for an optimizer's weak reference, which is only compared.
  std::vector<const PyObject*> stepEnds;
  // Each replay records the same events anew, so their times are those of the latest.
  std::atomic<uint64_t> replays{0};

 private:
  int64_t numberOf(int64_t tensorId);

  const bool canBeReplayed_;
  Id id_ = 0;
  int callCount_ = 0;
  std::vector<int64_t> callRows_;
  std::vector<std::vector<int64_t>> redistributions_;
  std::map<int64_t, int64_t> tensors_;
  std::vector<Channel> channels_;
  std::vector<Span> spans_;
};

}  // namespace commtrace
