// How long communication held the rank, worked out from its records in the order of their issue.
#pragma once

#include <vector>

#include "journal/catalogue.h"

namespace commtrace {

// The time that its training threads were blocked.
class HostHolds {
 public:
  HostHolds();

  int64_t of(const format::Collective& call, Catalogue::Context context);
  // Any other thread runs beside the training, as an asynchronous checkpoint's does.
  bool trains(uint32_t thread) const { return thread == main_ || thread == busiest_; }

 private:
  const uint32_t main_;
  uint32_t busiest_ = 0;
  uint64_t lead_ = 0;
  int64_t insideUntil_ = 0, lastWait_ = 0, lastBlocked_ = 0;
};

// The time that the device's compute stream spent running a call, or waiting for one on another stream.
class DeviceHolds {
 public:
  // FSDP makes blocking calls too, but in streams of its own, so they are not `isInline`.
  int64_t of(const format::Collective& call, int64_t id, bool isInline);
  int64_t of(const format::StreamWait& wait);

 private:
  struct Stream {
    uint64_t holds = 0;
    bool runsInline = false, runsAside = false;

    uint64_t votes() const { return runsInline || !runsAside ? holds : 0; }
  };
  static constexpr int64_t kEndsKept = 1 << 15;

  Stream& stream(uint16_t number);
  // The compute stream is the one that is held most often, of those that are not there only to run calls.
  int64_t hold(uint16_t number, int64_t from, int64_t until);

  std::vector<Stream> streams_;
  uint16_t compute_ = 0;
  // Of the latest calls, by their ids.
  std::vector<std::pair<int64_t, int64_t>> ends_;
  int64_t lastFrom_ = 0;
};

// The time during which any of them ran. Each is a start and an end.
int64_t lengthOfUnion(std::vector<std::pair<int64_t, int64_t>> stretches);

}  // namespace commtrace
