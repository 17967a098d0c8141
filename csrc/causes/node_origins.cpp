#include "causes/node_origins.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>

namespace commtrace {
namespace {

// Nothing tells us when a graph is freed. Steps do, nearly: beyond the first bound, only the last step's
// points are kept. The second bound, of 6 MB, is for jobs that count no steps.
constexpr size_t kPointsAlwaysKept = 1 << 13;
constexpr size_t kMostPoints = 1 << 18;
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

void NodeOrigins::append(ThreadOrigins& origins, const Point& point) {
  auto& points = origins.points;
  if (!points.empty() && points.back().sequence == point.sequence) {
    points.pop_back();
  }
  if (points.empty() || points.back().claimed || point.claimed || points.back().origin != point.origin) {
    points.push_back(point);
  }
  if (points.size() > kMostPoints) {
    points.pop_front();
  }
}

void NodeOrigins::enter(const Lock&, const Origin& origin) {
  append(ofThisThread(), {at::sequence_number::peek(), origin, false});
}

void NodeOrigins::claimLastNode(const Lock&, const Origin& origin) {
  ThreadOrigins& origins = ofThisThread();
  const uint64_t next = at::sequence_number::peek();
  // A point at `next` means that the last node is claimed already, or was made before this module began.
  if (next == 0 || (!origins.points.empty() && origins.points.back().sequence >= next)) {
    return;
  }
  const Origin surrounding = origins.points.empty() ? Origin() : origins.points.back().origin;
  append(origins, {next - 1, origin, true});
  append(origins, {next, surrounding, false});
}

Origin NodeOrigins::find(const Lock&, uint64_t thread, uint64_t sequence) const {
  const auto found = threads_.find(thread);
  if (found == threads_.end()) {
    return {};
  }
  const auto& points = found->second.points;
  // Nearly every node is of the latest step, whose points are still in the processor's caches.
  size_t recent = 64;
  while (recent < points.size() && points[points.size() - recent].sequence > sequence) {
    recent *= 4;
  }
  const auto first = points.end() - std::min(recent, points.size());
  const auto after = std::ranges::upper_bound(first, points.end(), sequence, {}, &Point::sequence);
  return after == points.begin() ? Origin() : std::prev(after)->origin;
}

void NodeOrigins::stepEnded(const Lock&) {
  for (auto& [thread, origins] : threads_) {
    auto& points = origins.points;
    while (points.size() > kPointsAlwaysKept && points.front().sequence < origins.lastStepEnd) {
      points.pop_front();
    }
    origins.lastStepEnd = points.empty() ? 0 : points.back().sequence;
  }
}

}  // namespace commtrace
