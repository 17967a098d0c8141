// Counts a journal's records into summaries of steps and totals by call site. It does so many at a time, once
// they have ended, so that a call itself touches none of this.
#pragma once

#include <map>

#include "journal/backlog.h"
#include "journal/catalogue.h"
#include "journal/holds.h"
#include "journal/summaries.h"
#include "journal/totals.h"

namespace commtrace {

// A moment in a journal: the id of the next record in each stream that is counted.
struct Counts {
  int64_t collectives = 0, redistributions = 0, replays = 0, streamWaits = 0;

  // Stream waits are in no totals.
  bool covers(const Counts& other) const {
    return collectives >= other.collectives && redistributions >= other.redistributions &&
           replays >= other.replays;
  }
};

class Ledger {
 public:
  Ledger(uint32_t chunkSize, Summaries summaries, size_t mostTotals);

  void chunkBegun(format::Stream stream, std::shared_ptr<Region> chunk);
  void attached(format::Attachment kind, int64_t key, std::string_view value);
  void stepEnded(const format::Step& step);
  void spanEnded(const format::Span& span);

  // Counts the records that have settled, and all that come before `forced`.
  COMMTRACE_APART void catchUp(int64_t time, const Counts& forced = {});
  Counts counted() const;
  // All that was issued before the result has been counted.
  int64_t completeUntil(int64_t time) const;

  std::string encodeTotals() const;

  Catalogue catalogue;
  Summaries summaries;

 private:
  void count(const format::Collective& call, int64_t id);
  void count(const format::Redistribution& redistribution, int64_t);
  void count(const format::Replay& replay, int64_t id);
  void count(const format::StreamWait& wait, int64_t);

  Backlog<format::Collective> collectives_;
  Backlog<format::Redistribution> redistributions_;
  Backlog<format::Replay> replays_;
  Backlog<format::StreamWait> streamWaits_;
  // The attachments of records in those backlogs.
  std::map<int64_t, std::vector<int64_t>> oddBytes_, replayTimes_;
  Totals totals_;
  HostHolds hostHolds_;
  DeviceHolds deviceHolds_;
};

}  // namespace commtrace
