#include "journal/splits.h"

#include <algorithm>
#include <numeric>

#include "journal/format.h"
#include "journal/varints.h"

namespace commtrace {
namespace {

void appendSplits(std::string& bytes, const Splits& splits) {
  if (!splits || splits->empty()) {
    return appendVarints(bytes, splits.has_value(), 0, 0);
  }
  const uint64_t least = std::ranges::min(*splits);
  uint64_t unit = splits->size() > format::kMostEvenSplits;
  for (const uint64_t split : *splits) {
    if (split != least && (unit == 0 || (split - least) % unit != 0)) {
      unit = std::gcd(unit, split - least);
    }
  }
  appendVarints(bytes, splits->size() + 1, least, unit);
  if (unit != 0) {
    for (const uint64_t split : *splits) {
      appendVarint(bytes, (split - least) / unit);
    }
  }
}

}  // namespace

std::string packSplits(const Splits& in, const Splits& out) {
  std::string bytes;
  appendSplits(bytes, in);
  appendSplits(bytes, out);
  return bytes;
}

}  // namespace commtrace
