#include "journal/totals.h"

#include <algorithm>

#include "journal/varints.h"

namespace commtrace {

Totals::Sums& Totals::add(const Key& key) {
  Key chosen = key;
  if (rows_.size() >= capacity_ - capacity_ / 8) {
    chosen = {key.op, key.site, -1, 0, key.layout};
  }
  if (rows_.size() >= capacity_ && !valueOf(places_, wordsOf(chosen))) {
    chosen = {key.op, 0, -1, 0, key.layout != 0 ? format::kAnyLayout : 0};
  }
  Sums*& place = places_[wordsOf(chosen)];
  place = place ? place : &rows_.emplace_back(chosen, Sums()).second;
  return *place;
}

void Totals::appendTo(std::string& bytes) const {
  for (const auto& [key, sums] : rows_) {
    appendVarints(bytes, key.op, key.site, std::max<int64_t>(key.peer, -1) + 1, key.context, key.layout,
                  sums.count, sums.bytes, sums.inBytes, sums.time, sums.blocked, sums.inexact);
  }
}

}  // namespace commtrace
