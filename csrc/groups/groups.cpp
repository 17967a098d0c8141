#include "groups/groups.h"

#include <numeric>
#include <set>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "session/session.h"

namespace commtrace {
namespace {

// torch has no way to ask whether a group supports something, other than to try.
template <class Value, class Question>
Value tryAsking(Value otherwise, Question&& question) {
  try {
    return question();
  } catch (const std::exception&) {
    return otherwise;
  }
}

std::string backendNamesOf(c10d::ProcessGroup& group) {
  std::set<std::string> names;
  for (const c10::Device device : group.getDeviceTypes()) {
    names.insert(backendNameOf(group, device.type()));
  }
  return c10::Join(",", names);
}

std::vector<int64_t> membersKnownToBackend(c10d::ProcessGroup& group, const std::string& description) {
  return tryAsking(std::vector<int64_t>(), [&] {
    const auto backend = group.getBackend(group.getDeviceTypes().at(0).type());
    const auto options = backend->getBackendOptions();
    std::vector<int64_t> ranks;
    if (options) {
      ranks.assign(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end());
    }
    if (ranks.empty() && description == "default_pg") {
      ranks.resize(group.getSize());
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    return ranks;
  });
}

std::shared_ptr<const Group> defineGroup(const Lock& lock, Session& session, std::shared_ptr<Group> made,
                                         const std::string& backend) {
  Group& group = *made;
  std::vector<Lease> parts;
  const auto text = [&](const std::string& value) {
    return parts.emplace_back(session.definitions.lease(lock, format::Definition::String, value))->id;
  };
  group.nameId = text(group.name);
  std::vector<int64_t> row{group.nameId, group.description.empty() ? 0 : text(group.description),
                           backend.empty() ? 0 : text(backend), group.size};
  row.insert(row.end(), group.ranks.begin(), group.ranks.end());
  group.definition = session.definitions.add(lock, format::Definition::Group, bytesOf(row), std::move(parts));
  group.id = group.definition->id;
  return made;
}

void forgetCounts(Session& session, const Group& group) {
  for (const auto& recording : session.recordings) {
    recording->counters.erase(group.id);
  }
}

}  // namespace

Groups::Entry& Groups::entryOf(Session& session, c10d::ProcessGroup& group) {
  if (Entry* known = valueOf(entries_, &group)) {
    return *known;
  }
  eraseIf(entries_, [&](const Entry& entry) {
    const bool destroyed = entry.weak.expired();
    if (destroyed && entry.group) {
      forgetCounts(session, *entry.group);
    }
    return destroyed;
  });
  const c10::weak_intrusive_ptr<c10d::ProcessGroup> weak(
      c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(&group));
  return entries_.emplace(&group, Entry{weak, nullptr, 0}).first->second;
}

std::shared_ptr<const Group> Groups::find(Session& session, c10d::ProcessGroup& group, bool runsPython) {
  if (meshesPending && runsPython) {
    meshesPending = false;
    session.describer.tell("name_pending_meshes");
  }
  {
    const Lock lock;
    if (const Entry* entry = valueOf(entries_, &group); entry && entry->group) {
      return entry->group;
    }
  }
  return learn(session, group, runsPython);
}

std::shared_ptr<const Group> Groups::learn(Session& session, c10d::ProcessGroup& group, bool runsPython) {
  const auto made = std::make_shared<Group>();
  Group& found = *made;
  found.rank = group.getRank();
  found.size = group.getSize();
  if (group.hasBackends()) {
    found.name = group.getGroupName();
    found.description = group.getGroupDesc();
  }
  if (runsPython) {
    const auto question = [&](py::handle describer) {
      return describer.attr("members")(reinterpret_cast<uintptr_t>(&group)).cast<std::vector<int64_t>>();
    };
    found.ranks = session.describer.ask(question).value_or(std::vector<int64_t>());
  }
  if (found.ranks.empty()) {
    found.ranks = membersKnownToBackend(group, found.description);
  }
  const std::string backend = backendNamesOf(group);
  const Lock lock;
  Entry& entry = entryOf(session, group);
  found.dimension = entry.dimension;
  return entry.group ? entry.group : entry.group = defineGroup(lock, session, made, backend);
}

void Groups::setDimension(const Lock&, Session& session, c10d::ProcessGroup& group, Id dimension) {
  Entry& entry = entryOf(session, group);
  entry.dimension = dimension;
  if (entry.group) {
    entry.group->dimension = dimension;
  }
}

std::shared_ptr<const Group> Groups::foreign(Session& session, const std::string& name,
                                             const std::string& description) {
  const Lock lock;
  // Nothing says when such a group ends. One that is met again after this counts as a new one of its name.
  if (foreign_.size() >= 4096 && !foreign_.contains(name)) {
    for (const auto& [_, group] : std::exchange(foreign_, {})) {
      forgetCounts(session, *group);
    }
  }
  auto& known = foreign_[name];
  if (!known) {
    const auto group = std::make_shared<Group>();
    group->name = name;
    group->description = description;
    known = defineGroup(lock, session, group, "");
  }
  return known;
}

c10::intrusive_ptr<c10d::ProcessGroup> resolveGroup(const std::string& name) {
  return tryAsking(c10::intrusive_ptr<c10d::ProcessGroup>(),
                   [&] { return c10d::resolve_process_group(name); });
}

std::string backendNameOf(c10d::ProcessGroup& group, c10::DeviceType device) {
  return tryAsking(std::string(), [&] { return group.getBackend(device)->getBackendName(); });
}

int64_t backendSequenceOf(c10d::ProcessGroup& group, c10::DeviceType device) {
  return tryAsking<int64_t>(-1, [&] { return group.getBackend(device)->getSequenceNumberForGroup(); });
}

}  // namespace commtrace
