// Sums by call site, in a table that never outgrows its capacity by more than a row for each operation.
#pragma once

#include <deque>
#include <string>

#include "base/hot_path.h"
#include "base/maps.h"
#include "journal/format.h"

namespace commtrace {

class Totals {
 public:
  struct Key {
    format::Id op, site;  // both 0 for redistributions
    int32_t peer;
    format::Id context, layout;
  };
  struct Sums {
    uint64_t count = 0, bytes = 0, inBytes = 0, time = 0, blocked = 0, inexact = 0;
  };

  explicit Totals(size_t capacity) : capacity_(capacity) {}

  // Those of the finest key that has a row or room for one. Rows are never removed, so a reader can tell
  // which key that was.
  Sums& at(const Key& key) {
    Sums** place = valueOf(places_, wordsOf(key));
    return place ? **place : add(key);
  }
  void appendTo(std::string& bytes) const;

 private:
  // A site implies its op, and a key without one has no peer.
  static std::array<uint64_t, 2> wordsOf(const Key& key) {
    return {wordOf(key.site, key.site != 0 ? key.peer : key.op), wordOf(key.context, key.layout)};
  }
  COMMTRACE_APART Sums& add(const Key& key);

  const size_t capacity_;
  std::deque<std::pair<Key, Sums>> rows_;
  WordsMap<2, Sums*> places_;
};

}  // namespace commtrace
