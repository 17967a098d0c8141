#include "causes/node_origins.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>

namespace commtrace {
namespace {

// Nothing tells us when a graph is freed. Steps do, nearly: beyond the first bound, only the last step's
// ranges are kept. The second bound, of 6 MB, is for jobs that count no steps.
constexpr size_t kRangesAlwaysKept = 1 << 13;
constexpr size_t kMostRanges = 1 << 18;
constexpr size_t kMostThreads = 64;

}  // namespace

NodeOrigins::ThreadOrigins& NodeOrigins::ofThisThread() {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  if (thread != latestThread_) {
    switchTo(thread);
  }
  return *latest_;
}

void NodeOrigins::switchTo(uint64_t thread) {
  if (threads_.size() >= kMostThreads && !threads_.contains(thread)) {
    threads_.erase(std::ranges::min_element(threads_, {}, [](const auto& pair) { return pair.second.used; }));
  }
  latest_ = &threads_[thread];
  latest_->used = ++switches_;
  latestThread_ = thread;
}

void NodeOrigins::append(ThreadOrigins& origins, const Range& range) {
  auto& ranges = origins.ranges;
  if (!ranges.empty() && ranges.back().sequence == range.sequence) {
    ranges.pop_back();
  }
  if (ranges.empty() || ranges.back().claimed || range.claimed || ranges.back().origin != range.origin) {
    ranges.push_back(range);
  }
  if (ranges.size() > kMostRanges) {
    ranges.pop_front();
  }
}

void NodeOrigins::enter(const Lock&, const Origin& origin) {
  append(ofThisThread(), {at::sequence_number::peek(), origin, false});
}

void NodeOrigins::claimLastNode(const Lock&, const Origin& origin) {
  ThreadOrigins& origins = ofThisThread();
  const uint64_t next = at::sequence_number::peek();
  // A range at `next` means that the last node is claimed already, or was made before this module began.
  if (next == 0 || (!origins.ranges.empty() && origins.ranges.back().sequence >= next)) {
    return;
  }
  const Origin surrounding = origins.ranges.empty() ? Origin() : origins.ranges.back().origin;
  append(origins, {next - 1, origin, true});
  append(origins, {next, surrounding, false});
}

Origin NodeOrigins::find(const Lock&, uint64_t thread, uint64_t sequence) const {
  const auto found = threads_.find(thread);
  if (found == threads_.end()) {
    return {};
  }
  const auto& ranges = found->second.ranges;
  // Nearly every node is of the latest step, whose ranges are still in the processor's caches.
  size_t recent = 64;
  while (recent < ranges.size() && ranges[ranges.size() - recent].sequence > sequence) {
    recent *= 4;
  }
  const auto first = ranges.end() - std::min(recent, ranges.size());
  const auto after = std::ranges::upper_bound(first, ranges.end(), sequence, {}, &Range::sequence);
  return after == ranges.begin() ? Origin() : std::prev(after)->origin;
}

void NodeOrigins::stepEnded(const Lock&) {
  for (auto& [thread, origins] : threads_) {
    auto& ranges = origins.ranges;
    while (ranges.size() > kRangesAlwaysKept && ranges.front().sequence < origins.lastStepEnd) {
      ranges.pop_front();
    }
    origins.lastStepEnd = ranges.empty() ? 0 : ranges.back().sequence;
  }
}

}  // namespace commtrace
