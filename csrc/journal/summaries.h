// A row for each step, merged with its neighbours as it ages. The unfinished step has a row for each slice of
// time instead, and those merge in the same way.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/hot_path.h"
#include "journal/format.h"

namespace commtrace {

class Summaries {
 public:
  // In the order of the format. The kinds of span follow.
  enum Sum { Calls, Bytes, Redistributions, Time, Untimed, Blocked, Held, Replayed, FirstSpan };
  using Sums = std::array<uint64_t, FirstSpan + format::kSpanKinds>;

  // Slices end at whole multiples of their length in Unix time, so that those of all ranks match.
  Summaries(size_t capacity, int64_t start, int64_t toUnix);

  // Those of the row that a record with this step and these flags belongs to.
  Sums& sumsAt(uint32_t step, uint32_t flags, int64_t time);

  // Makes the slices up to `time`.
  void reach(int64_t time) {
    if (time > rows_.back().end) [[unlikely]] {
      addSlices(time);
    }
  }
  // A step that has ended before ends again, and takes in all that came since.
  void endStep(const format::Step& step);

  bool isCrowded() const { return finished_ > capacity_ - capacity_ / 8 || rows_.size() > capacity_; }
  COMMTRACE_RARE void thin();
  // Makes do with fewer rows from now on. False if it cannot.
  bool shrink();

  // The first row that has changed since the last `encode`.
  size_t firstChanged() const { return firstChanged_; }
  std::string encode(size_t first, int64_t time, int64_t completeUntil);

 private:
  struct Extremes {
    int64_t longestStep = 0, longest = 0, leastWork = 0, mostWork = 0;
  };
  struct Row {
    // The numbers of its steps, or of its slices.
    int64_t first, last;
    int64_t length, end;
    Sums sums{};
    // Only for several steps: a single one's calls may not all have been counted yet.
    Extremes extremes{};
  };

  static Extremes extremesOf(const Row& row);
  static void absorb(Row& row, const Row& next);
  COMMTRACE_APART void addSlices(int64_t time);
  Row sliceFrom(int64_t start, int64_t time) const;
  // These two give the new end of the range.
  size_t thin(size_t begin, size_t end, size_t most, double& coarseness);
  size_t mergeBlocks(size_t begin, size_t end, double coarseness);

  size_t capacity_;
  int64_t start_;
  const int64_t toUnix_;
  // Rows of finished steps, and then at least one slice.
  std::vector<Row> rows_;
  size_t finished_ = 0;
  size_t firstChanged_ = 0, lastFound_ = 0;
  bool explicitSteps_ = false;
  // The widest that a block may be, as a share of its age.
  double stepCoarseness_ = 0, sliceCoarseness_ = 0;
};

}  // namespace commtrace
