// Sums by call site, in a table that never outgrows its capacity by more than a row for each operation.
#pragma once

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
    Sums* sums = valueOf(sums_, wordsOf(key));
    return sums ? *sums : add(key);
  }
  void appendTo(std::string& bytes) const;

 private:
  static std::array<uint64_t, 3> wordsOf(const Key& key) {
    return {wordOf(key.op, key.site), wordOf(key.context, key.layout), key.peer < 0 ? 0 : key.peer + 1u};
  }
  COMMTRACE_APART Sums& add(const Key& key);

  const size_t capacity_;
  WordsMap<3, Sums> sums_;
};

}  // namespace commtrace
