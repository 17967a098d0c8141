#include "journal/definitions.h"

#include <algorithm>

namespace commtrace {

Id Definitions::intern(const Lock& lock, format::Definition kind, std::string_view value) {
  const Lease defined = lease(lock, kind, value);
  defined->permanent = true;
  return defined->id;
}

Lease Definitions::lease(const Lock& lock, format::Definition kind, std::string_view value,
                         std::vector<Lease> parts) {
  auto& known = known_[static_cast<size_t>(kind)];
  if (const auto* found = valueOf(known, value)) {
    return found->lock();
  }
  Lease defined = add(lock, kind, value, std::move(parts));
  known.emplace(defined->value, defined);
  return defined;
}

Lease Definitions::add(const Lock&, format::Definition kind, std::string_view value,
                       std::vector<Lease> parts) {
  if (all_.size() >= dropAt_) {
    dropUnused();
    dropAt_ = all_.size() * 3 / 2 + 1024;
  }
  const Id id = ++counts_[static_cast<size_t>(kind)];
  for (Journal* journal : journals_) {
    journal->define(kind, id, value);
  }
  return all_.emplace_back(new Defined{kind, id, std::string(value), std::move(parts)});
}

void Definitions::makePermanent(const Lock&, format::Definition kind, Id id) {
  for (const Lease& defined : all_) {
    defined->permanent |= defined->kind == kind && defined->id == id;
  }
}

void Definitions::dropUnused() {
  // Newest first, so that a definition lets go of its parts before their turn.
  for (auto entry = all_.rbegin(); entry != all_.rend(); ++entry) {
    if (Lease& defined = *entry; !defined->permanent && defined.use_count() == 1) {
      known_[static_cast<size_t>(defined->kind)].erase(defined->value);
      defined.reset();
    }
  }
  std::erase(all_, nullptr);
}

void Definitions::supply(const Lock&, Journal& journal) {
  dropUnused();
  for (const Lease& defined : all_) {
    journal.define(defined->kind, defined->id, defined->value);
  }
  journals_.push_back(&journal);
}

}  // namespace commtrace
