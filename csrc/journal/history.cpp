#include "journal/history.h"

#include <algorithm>

#include "base/clock.h"

namespace commtrace {
namespace {

constexpr uint64_t kLeastSizeForHistory = 48 << 10;
constexpr uint64_t kLargestArea = 4 << 20;
constexpr size_t kMostRows = 1 << 14;
// What a row of summaries and one of totals may take of an area. Both are usually under half of that.
constexpr size_t kAreaForSummary = 128, kAreaForTotal = 56;

constexpr size_t kFewestChunksBetweenCheckpoints = 32;
constexpr size_t kMostCheckpoints = 128;
constexpr size_t kMostCheckpointBytes = 4 << 20;

size_t rowsFor(uint64_t maxSize, uint32_t chunkSize, size_t rowSize) {
  return std::min(History::chunksFor(maxSize, chunkSize) * chunkSize / rowSize, kMostRows);
}

}  // namespace

size_t History::chunksFor(uint64_t maxSize, uint32_t chunkSize) {
  return maxSize < kLeastSizeForHistory
             ? 0
             : std::clamp<uint64_t>(maxSize / 16, chunkSize, kLargestArea) / chunkSize;
}

History::History(uint64_t maxSize, uint32_t chunkSize, int64_t start, int64_t toUnix, MakeChunk makeChunk)
    : ledger(chunkSize, Summaries(rowsFor(maxSize, chunkSize, kAreaForSummary), start, toUnix),
             rowsFor(maxSize, chunkSize, kAreaForTotal)),
      chunkSize_(chunkSize),
      areaChunks_(chunksFor(maxSize, chunkSize)),
      journalChunks_(maxSize / chunkSize),
      makeChunk_(std::move(makeChunk)),
      chunksToCheckpoint_(std::max(kFewestChunksBetweenCheckpoints, journalChunks_ / kMostCheckpoints)) {}

void History::chunkFinished() {
  ledger.catchUp(now());
  if (--chunksToCheckpoint_ == 0) {
    const size_t size =
        checkpoints_.emplace_back(Checkpoint{ledger.counted(), ledger.encodeTotals()}).totals.size();
    const size_t count = std::clamp<size_t>(kMostCheckpointBytes / size, 1, kMostCheckpoints);
    chunksToCheckpoint_ = std::max(kFewestChunksBetweenCheckpoints, journalChunks_ / count);
  }
}

bool History::cover(const Counts& moment) {
  if (!ledger.counted().covers(moment) || ledger.counted().streamWaits < moment.streamWaits) {
    ledger.catchUp(now(), moment);
  }
  if (stored_.counted.covers(moment)) {
    return true;
  }
  while (!checkpoints_.empty() && !checkpoints_.front().counted.covers(moment)) {
    checkpoints_.pop_front();
  }
  if (checkpoints_.empty()) {
    stored_ = {ledger.counted(), ledger.encodeTotals()};
  } else {
    stored_ = std::move(checkpoints_.front());
    checkpoints_.pop_front();
  }
  return store(now(), /*withTotals=*/true);
}

bool History::save(const Counts& forced) {
  const int64_t time = now();
  ledger.catchUp(time, forced);
  return store(time, /*withTotals=*/false);
}

bool History::store(int64_t time, bool withTotals) {
  ledger.summaries.reach(time);
  const size_t first = ledger.summaries.firstChanged();
  const std::string changes = ledger.summaries.encode(first, time, ledger.completeUntil(time));
  if (generation_ == 0 ||
      !fits(changes.size() + (withTotals ? stored_.totals.size() : 0), /*afresh=*/false)) {
    return beginGeneration(time);
  }
  if (withTotals) {
    write(format::Kept::Totals, 0, stored_.totals);
  }
  write(format::Kept::Summaries, static_cast<int64_t>(first), changes);
  return true;
}

bool History::beginGeneration(int64_t time) {
  std::string summaries;
  while (summaries = ledger.summaries.encode(0, time, ledger.completeUntil(time)),
         !fits(summaries.size() + stored_.totals.size(), /*afresh=*/true)) {
    if (!ledger.summaries.shrink()) {
      return false;
    }
  }
  // A generation that never reached the file is replaced, since the other area holds the one that did.
  if (const auto first = firstChunk_.lock(); !first || !first->isUnwritten()) {
    area_ = 1 - area_;
  }
  ++generation_;
  chunksUsed_ = 0;
  chunk_ = {};
  if (!stored_.totals.empty()) {
    write(format::Kept::Totals, 0, stored_.totals);
  }
  write(format::Kept::Summaries, 0, summaries);
  return true;
}

bool History::fits(size_t size, bool afresh) const {
  const size_t perChunk = chunkSize_ - sizeof(format::ChunkHeader) - sizeof(format::Fragment);
  const size_t room =
      afresh ? areaChunks_ * perChunk : (areaChunks_ - chunksUsed_) * perChunk + chunk_.room();
  // Each of two values has a header and padding, and may skip the end of a chunk.
  return size + 4 * OpenChunk::kLeastFragment <= room;
}

void History::write(format::Kept kind, int64_t key, std::string_view value) {
  for (bool isFirst = true; !value.empty(); isFirst = false) {
    if (chunk_.room() < OpenChunk::kLeastFragment) {
      std::vector<uint64_t>& area = areas_[area_];
      const bool isNew = chunksUsed_ == area.size();
      auto region = makeChunk_(isNew ? std::nullopt : std::optional(area[chunksUsed_]));
      if (isNew) {
        area.push_back(region->offset());
      }
      if (chunksUsed_ == 0) {
        firstChunk_ = region;
      }
      chunk_.begin(std::move(region), chunkSize_, format::Stream::History, generation_, chunksUsed_++);
    }
    chunk_.writeFragment(static_cast<uint16_t>(kind), key, value, isFirst);
  }
}

std::vector<uint64_t> History::erase() {
  std::vector<uint64_t> offsets;
  // The older generation first, or a reader could take it for the latest.
  for (const size_t area : {1 - area_, area_}) {
    for (const uint64_t offset : areas_[area]) {
      const auto region = makeChunk_(offset);
      region->commit(region->data(), chunkSize_);
      offsets.push_back(offset);
    }
  }
  return offsets;
}

}  // namespace commtrace
