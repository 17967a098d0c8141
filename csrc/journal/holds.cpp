#include "journal/holds.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace commtrace {

HostHolds::HostHolds() : main_(getpid()) {}

int64_t HostHolds::of(const format::Collective& call, Catalogue::Context context) {
  // A majority vote, which needs no count for each thread.
  busiest_ = lead_ == 0 ? call.thread : busiest_;
  lead_ += call.thread == busiest_ ? 1 : -1;
  // A custom collective's time includes that of the calls inside it.
  if (!(trains(call.thread) || context.isInModel) || call.issue < insideUntil_) {
    return 0;
  }
  if (call.wait == 0) {
    insideUntil_ = call.issue + call.blocked;
    return call.blocked;
  }
  // The calls of a batch are waited for together, and each has all of that time.
  const int64_t shared = std::exchange(lastWait_, call.wait) == call.wait ? lastBlocked_ : 0;
  lastBlocked_ = std::max(call.blocked, shared);
  return lastBlocked_ - shared;
}

DeviceHolds::Stream& DeviceHolds::stream(uint16_t number) {
  streams_.resize(std::max<size_t>(streams_.size(), number + 1));
  return streams_[number];
}

int64_t DeviceHolds::hold(uint16_t number, int64_t from, int64_t until) {
  ++stream(number).holds;
  compute_ = streams_[number].votes() > streams_[compute_].votes() ? number : compute_;
  // Calls that were launched together share their times.
  const bool isNew = number == compute_ && from > 0 && std::exchange(lastFrom_, from) != from;
  return isNew && until > from ? until - from : 0;
}

int64_t DeviceHolds::of(const format::Collective& call, int64_t id, bool isInline) {
  ends_.resize(kEndsKept);
  ends_[id % kEndsKept] = {id, call.done};
  (isInline ? stream(call.stream).runsInline : stream(call.stream).runsAside) = true;
  return isInline ? hold(call.stream, call.start, call.done) : 0;
}

int64_t DeviceHolds::of(const format::StreamWait& wait) {
  if (ends_.empty() || wait.collective < 0) {
    return 0;
  }
  const auto [id, end] = ends_[wait.collective % kEndsKept];
  return hold(wait.stream, wait.reached, id == wait.collective ? end : 0);
}

int64_t lengthOfUnion(std::vector<std::pair<int64_t, int64_t>> stretches) {
  std::ranges::sort(stretches);
  int64_t length = 0, covered = 0;
  for (const auto& [start, end] : stretches) {
    length += std::max<int64_t>(end - std::max(start, covered), 0);
    covered = std::max(covered, end);
  }
  return length;
}

}  // namespace commtrace
