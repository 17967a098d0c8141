// The process groups that have been met, with their members as global ranks.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "journal/definitions.h"

namespace commtrace {

class Session;

struct Group {
  int globalRankOf(int64_t member) const {
    return member >= 0 && member < std::ssize(ranks) ? static_cast<int>(ranks[member]) : -1;
  }

  Id id = 0;
  Id nameId = 0;
  Lease definition;
  // The mesh dimension that it stands for when a call's own mesh is not known. Guarded by the tracer's lock.
  mutable Id dimension = 0;
  // The session's `tracesOpened` when the group's start was last noted in them.
  mutable std::atomic<uint32_t> tracesMet{0};
  int rank = -1;
  int size = -1;
  std::vector<int64_t> ranks;  // empty if unknown
  std::string name;
  std::string description;
};

class Groups {
 public:
  // These two take the tracer's lock themselves.
  std::shared_ptr<const Group> find(Session& session, c10d::ProcessGroup& group, bool runsPython);
  // For a custom collective whose group is not one of torch's.
  std::shared_ptr<const Group> foreign(Session& session, const std::string& name,
                                       const std::string& description);

  void setDimension(const Lock&, Session& session, c10d::ProcessGroup& group, Id dimension);

  // Set while a mesh has been made whose groups are not filled in yet.
  std::atomic<bool> meshesPending{false};

 private:
  struct Entry {
    // Keeps the address from being reused, and none of the group's resources.
    c10::weak_intrusive_ptr<c10d::ProcessGroup> weak;
    std::shared_ptr<const Group> group;
    Id dimension;  // kept here until the group is first used
  };

  COMMTRACE_RARE std::shared_ptr<const Group> learn(Session& session, c10d::ProcessGroup& group,
                                                    bool runsPython);
  Entry& entryOf(Session& session, c10d::ProcessGroup& group);

  FlatMap<const c10d::ProcessGroup*, Entry> entries_;
  BytesMap<std::shared_ptr<const Group>> foreign_;
};

// Null if torch has no group of that name.
c10::intrusive_ptr<c10d::ProcessGroup> resolveGroup(const std::string& name);

// Empty if the group has none for that device.
std::string backendNameOf(c10d::ProcessGroup& group, c10::DeviceType device);

// -1 if the backend keeps none.
int64_t backendSequenceOf(c10d::ProcessGroup& group, c10::DeviceType device);

}  // namespace commtrace
