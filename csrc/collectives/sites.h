// What stays the same between the calls of one kind on one group.
#pragma once

#include "collectives/message.h"
#include "groups/groups.h"

namespace commtrace {

struct Site {
  Id id = 0;
  // The backend queues work on a device and returns, so the host's clock says nothing of its end.
  bool runsOnDevice = false;
  bool isNccl = false;
  bool tagsProfilerItself = false;
};

class Sites {
 public:
  // `processGroup` may be null for a custom collective. Takes the tracer's lock itself.
  Site find(Session& session, const Message& message, const Group& group, c10d::ProcessGroup* processGroup,
            std::optional<Id> meshDimension);

 private:
  using Key = std::array<uint64_t, 3>;
  COMMTRACE_RARE Site learn(Session& session, const Message& message, const Group& group,
                            c10d::ProcessGroup* processGroup, Id dimension, const Key& key);

  WordsMap<3, std::pair<Site, Lease>> sites_;
};

// As in `torch.float32`, without the prefix.
std::string dtypeName(c10::ScalarType dtype);

}  // namespace commtrace
