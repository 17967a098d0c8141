// Interns strings and rows of ids, and keeps every open journal supplied with them.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "base/lock.h"
#include "base/maps.h"
#include "journal/journal.h"

namespace commtrace {

using format::Id;

class Definitions {
 public:
  COMMTRACE_APART Id intern(const Lock& lock, format::Definition kind, std::string_view value) {
    auto& known = known_[static_cast<size_t>(kind)];
    const auto found = known.find(value);
    return found != known.end() ? found->second : known[std::string(value)] = add(lock, kind, value);
  }

  Id string(const Lock& lock, std::string_view text) {
    return intern(lock, format::Definition::String, text);
  }

  // For things that are distinct even when they read the same.
  COMMTRACE_RARE Id add(const Lock&, format::Definition kind, std::string_view value) {
    const Id id = ++counts_[static_cast<size_t>(kind)];
    history_.push_back({kind, id, std::string(value)});
    for (Journal* journal : journals_) {
      journal->define(kind, id, value);
    }
    return id;
  }

  // A trace that begins inside another shares its ids, so it first gets all that were given out.
  void supply(const Lock&, Journal& journal) {
    for (const Entry& entry : history_) {
      journal.define(entry.kind, entry.id, entry.value);
    }
    journals_.push_back(&journal);
  }

  void forget(const Lock&, Journal& journal) { std::erase(journals_, &journal); }

 private:
  struct Entry {
    format::Definition kind;
    Id id;
    std::string value;
  };
  static constexpr size_t kKinds = static_cast<size_t>(format::Definition::Graph) + 1;

  std::array<BytesMap<Id>, kKinds> known_;
  std::array<Id, kKinds> counts_{};
  std::vector<Entry> history_;
  std::vector<Journal*> journals_;
};

}  // namespace commtrace
