// Where in the forward code each autograd node was made. A node carries its thread and a sequence number, so
// noting that number at each module's entry and exit costs the operators in between nothing.
#pragma once

#include <deque>
#include <unordered_map>

#include "journal/definitions.h"

namespace commtrace {

struct Origin {
  Id module = 0;
  Id stack = 0;
  // The module that called checkpoint(), or else `module` again.
  Id moduleOutsideCheckpoint = 0;

  bool operator==(const Origin&) const = default;
};

class NodeOrigins {
 public:
  // The nodes that this thread makes from now on come from `origin`.
  COMMTRACE_HOT void enter(const Lock&, const Origin& origin);
  // Only the node that this thread made last comes from `origin`. The first such claim stands.
  COMMTRACE_HOT void claimLastNode(const Lock&, const Origin& origin);
  // Empty if the node was made outside any module, before the trace, or too long ago.
  Origin find(const Lock&, uint64_t thread, uint64_t sequence) const;

  COMMTRACE_APART void stepEnded(const Lock&);

 private:
  // The nodes from `sequence` up to the next range's.
  struct Range {
    uint64_t sequence;
    Origin origin;
    bool claimed;
  };
  struct ThreadOrigins {
    std::deque<Range> ranges;
    uint64_t lastStepEnd = 0;
    uint64_t used = 0;
  };

  ThreadOrigins& ofThisThread();
  COMMTRACE_RARE void switchTo(uint64_t thread);
  COMMTRACE_HOT static void append(ThreadOrigins& origins, const Range& range);

  std::unordered_map<uint64_t, ThreadOrigins> threads_;
  // Nearly always, one thread makes all the nodes.
  uint64_t latestThread_ = 0;
  ThreadOrigins* latest_ = nullptr;
  uint64_t switches_ = 0;
};

}  // namespace commtrace
