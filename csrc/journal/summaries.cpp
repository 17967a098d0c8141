#include "journal/summaries.h"

#include <algorithm>
#include <ranges>

#include "journal/varints.h"

namespace commtrace {
namespace {

constexpr int64_t kSlice = 250'000'000;
// A process that was stopped for longer gets one slice for all that time.
constexpr int64_t kLongestGap = 256 * kSlice;
constexpr size_t kFewestRows = 8;
// Beyond this, no two blocks can merge.
constexpr double kCoarsest = 1 << 30;

}  // namespace

Summaries::Summaries(size_t capacity, int64_t start, int64_t toUnix)
    : capacity_(std::max(capacity, kFewestRows)),
      start_(start),
      toUnix_(toUnix),
      rows_{sliceFrom(start, start)} {}

Summaries::Row Summaries::sliceFrom(int64_t start, int64_t time) const {
  const int64_t number = (time + toUnix_) / kSlice;
  const int64_t end = (number + 1) * kSlice - toUnix_;
  return {number, number, end - start, end};
}

void Summaries::addSlices(int64_t time) {
  firstChanged_ = std::min(firstChanged_, rows_.size() - 1);
  for (int64_t end = rows_.back().end; end < time; end = rows_.back().end) {
    rows_.push_back(sliceFrom(end, time - end > kLongestGap ? time - kSlice : end));
  }
}

Summaries::Sums& Summaries::sumsAt(uint32_t stamped, uint32_t flags, int64_t time) {
  const int64_t step = explicitSteps_ && !(flags & format::kExplicitStep) ? 0 : stamped;
  const auto isBefore = [&](size_t index) {
    const Row& row = rows_[index];
    // What came between the parts of an optimizer's step has the next step's number.
    return index < finished_ ? row.last < step && row.end < time
                             : index + 1 < rows_.size() && row.end < time &&
                                   (finished_ == 0 || rows_[finished_ - 1].last < step);
  };
  if (lastFound_ >= rows_.size() || isBefore(lastFound_) || (lastFound_ > 0 && !isBefore(lastFound_ - 1))) {
    // Most searches are for one of the last rows.
    size_t reach = 1;
    while (reach < rows_.size() && !isBefore(rows_.size() - reach - 1)) {
      reach = std::min(2 * reach, rows_.size());
    }
    lastFound_ =
        *std::ranges::partition_point(std::views::iota(rows_.size() - reach, rows_.size()), isBefore);
  }
  firstChanged_ = std::min(firstChanged_, lastFound_);
  return rows_[lastFound_].sums;
}

void Summaries::endStep(const format::Step& step) {
  explicitSteps_ = step.flags & format::kExplicitStep;
  while (finished_ > 0 && rows_[finished_ - 1].last >= step.number) {
    --finished_;
  }
  Row& row = rows_[finished_];
  for (size_t index = finished_ + 1; index < rows_.size(); ++index) {
    absorb(row, rows_[index]);
  }
  start_ = step.number == 0 ? step.start : start_;
  row = {step.number, step.number, step.end - step.start, step.end, row.sums};
  firstChanged_ = std::min(firstChanged_, finished_);
  rows_.resize(++finished_);
  rows_.push_back(sliceFrom(step.end, step.end));
  sliceCoarseness_ = 0;
}

Summaries::Extremes Summaries::extremesOf(const Row& row) {
  const auto work = static_cast<int64_t>(row.length - std::min<uint64_t>(row.sums[Held], row.length));
  return row.first == row.last ? Extremes{row.first, row.length, work, work} : row.extremes;
}

void Summaries::absorb(Row& row, const Row& next) {
  const Extremes own = extremesOf(row), other = extremesOf(next);
  const Extremes& longer = other.longest > own.longest ? other : own;
  row.extremes = {longer.longestStep, longer.longest, std::min(own.leastWork, other.leastWork),
                  std::max(own.mostWork, other.mostWork)};
  row.last = next.last;
  row.length += next.length;
  row.end = next.end;
  std::ranges::transform(row.sums, next.sums, row.sums.begin(), std::plus());
}

size_t Summaries::mergeBlocks(size_t begin, size_t end, double coarseness) {
  const int64_t newest = rows_[end - 1].last;
  size_t kept = begin;
  for (size_t index = begin; index < end; ++kept) {
    const int64_t number = rows_[index].first, taken = kept > begin ? rows_[kept - 1].last : -1;
    int64_t last = number;
    for (int64_t width = 2;
         (number & -width) > taken && width <= coarseness * (newest - (number | (width - 1))); width *= 2) {
      last = number | (width - 1);
    }
    rows_[kept] = rows_[index];
    for (++index; index < end && rows_[index].last <= last; ++index) {
      absorb(rows_[kept], rows_[index]);
    }
  }
  rows_.erase(rows_.begin() + kept, rows_.begin() + end);
  return kept;
}

size_t Summaries::thin(size_t begin, size_t end, size_t most, double& coarseness) {
  if (end <= begin + most) {
    return end;
  }
  firstChanged_ = std::min(firstChanged_, begin);
  most = std::max<size_t>(most - most / 4, 2);
  coarseness = std::max(coarseness, 1.0 / most);
  while ((end = mergeBlocks(begin, end, coarseness)) > begin + most && coarseness < kCoarsest) {
    coarseness *= 1.125;
  }
  // The smallest journals have too few rows for a long run's blocks.
  for (; end > begin + most; --end) {
    absorb(rows_[begin], rows_[begin + 1]);
    rows_.erase(rows_.begin() + begin + 1);
  }
  return end;
}

void Summaries::thin() {
  // Step 0 holds the job's set-up, so it stays apart.
  finished_ = thin(1, finished_, capacity_ - capacity_ / 8 - 1, stepCoarseness_);
  thin(finished_, rows_.size(), capacity_ - finished_, sliceCoarseness_);
}

bool Summaries::shrink() {
  const size_t before = capacity_;
  capacity_ = std::max(capacity_ - capacity_ / 4, kFewestRows);
  thin();
  return capacity_ < before;
}

std::string Summaries::encode(size_t first, int64_t time, int64_t completeUntil) {
  std::string bytes;
  appendVarints(bytes, start_, completeUntil);
  for (size_t index = first; index < rows_.size(); ++index) {
    const Row& row = rows_[index];
    if (index < finished_) {
      const auto [longestStep, longest, leastWork, mostWork] = extremesOf(row);
      appendVarints(bytes, row.last - row.first + 1, row.length, longestStep - row.first, longest, leastWork,
                    mostWork);
    } else {
      appendVarints(bytes, 0, row.length - std::clamp<int64_t>(row.end - time, 0, row.length), 0, 0, 0, 0);
    }
    for (const uint64_t sum : row.sums) {
      appendVarint(bytes, sum);
    }
  }
  firstChanged_ = rows_.size() - 1;
  return bytes;
}

}  // namespace commtrace
