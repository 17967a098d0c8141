#include "journal/totals.h"

#include "journal/varints.h"

namespace commtrace {

Totals::Sums& Totals::add(const Key& key) {
  if (sums_.size() < capacity_ - capacity_ / 8) {
    return sums_[wordsOf(key)];
  }
  const auto withoutContext = wordsOf({key.op, key.site, -1, 0, key.layout});
  if (sums_.size() < capacity_ || sums_.count(withoutContext) > 0) {
    return sums_[withoutContext];
  }
  return sums_[wordsOf({key.op, 0, -1, 0, key.layout != 0 ? format::kAnyLayout : 0})];
}

void Totals::appendTo(std::string& bytes) const {
  for (const auto& [words, sums] : sums_) {
    const auto [what, why, peer] = words;
    appendVarints(bytes, what >> 32, what & UINT32_MAX, peer, why >> 32, why & UINT32_MAX, sums.count,
                  sums.bytes, sums.inBytes, sums.time, sums.blocked, sums.inexact);
  }
}

}  // namespace commtrace
