// Interns strings and rows of ids, and keeps every open journal supplied with them.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/lock.h"
#include "base/maps.h"
#include "journal/journal.h"

namespace commtrace {

using format::Id;

struct Defined;
// Keeps a definition's id usable. Without one, it is forgotten, and traces that begin later do not get it.
using Lease = std::shared_ptr<Defined>;

struct Defined {
  const format::Definition kind;
  const Id id;
  const std::string value;
  // What its value refers to.
  const std::vector<Lease> parts;
  bool permanent = false;
};

class Definitions {
 public:
  // For what the job's code bounds, such as lines and modules. These last as long as the session.
  COMMTRACE_APART Id intern(const Lock& lock, format::Definition kind, std::string_view value);
  Id string(const Lock& lock, std::string_view text) {
    return intern(lock, format::Definition::String, text);
  }

  // For what a job can make without end, such as groups and the names of custom collectives.
  COMMTRACE_APART Lease lease(const Lock& lock, format::Definition kind, std::string_view value,
                              std::vector<Lease> parts = {});
  // The same, for things that are distinct even when they read the same.
  COMMTRACE_RARE Lease add(const Lock&, format::Definition kind, std::string_view value,
                           std::vector<Lease> parts);
  bool knows(const Lock&, format::Definition kind, std::string_view value) const {
    return known_[static_cast<size_t>(kind)].contains(value);
  }
  COMMTRACE_RARE void makePermanent(const Lock&, format::Definition kind, Id id);

  // A trace that begins inside another shares its ids, so it first gets all that are in use.
  void supply(const Lock&, Journal& journal);
  void forget(const Lock&, Journal& journal) { std::erase(journals_, &journal); }

 private:
  static constexpr size_t kKinds = static_cast<size_t>(format::Definition::Graph) + 1;

  void dropUnused();

  // Oldest first, so that each comes after its parts.
  std::vector<Lease> all_;
  size_t dropAt_ = 0;
  // The keys point into the definitions.
  std::array<std::unordered_map<std::string_view, std::weak_ptr<Defined>>, kKinds> known_;
  std::array<Id, kKinds> counts_{};
  std::vector<Journal*> journals_;
};

}  // namespace commtrace
