// Keeps the ledger's summaries and totals in the file, where they outlive the records.
//
// It has two areas of chunks, which the records never use. A generation fills one of them: first all that
// there is to keep, then changes. The next begins in the other area, so a process that is killed leaves one
// whole.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>

#include "journal/chunk.h"
#include "journal/ledger.h"

namespace commtrace {

class History {
 public:
  // Gives a chunk of zeros at that offset, or with none at the end of the file. It may throw.
  using MakeChunk = std::function<std::shared_ptr<Region>(std::optional<uint64_t>)>;

  // In each area. With 0, the limit is too small for a history.
  static size_t chunksFor(uint64_t maxSize, uint32_t chunkSize);

  History(uint64_t maxSize, uint32_t chunkSize, int64_t start, int64_t toUnix, MakeChunk makeChunk);

  // The chunks that it may still add to the file.
  size_t reserved() const { return 2 * areaChunks_ - areas_[0].size() - areas_[1].size(); }

  void chunkFinished();
  // These two are false if what there is to keep does not fit.
  // Stores totals that include all records before that moment, which can then be dropped.
  [[nodiscard]] bool cover(const Counts& moment);
  // Stores the summaries as they are now.
  [[nodiscard]] bool save(const Counts& forced);

  // Wipes its chunks, and gives their offsets.
  std::vector<uint64_t> erase();

  Ledger ledger;

 private:
  struct Checkpoint {
    Counts counted;
    std::string totals;
  };

  bool store(int64_t time, bool withTotals);
  bool beginGeneration(int64_t time);
  // Whether the current area has room for values of that size, or with `afresh` an empty one has.
  bool fits(size_t size, bool afresh) const;
  void write(format::Kept kind, int64_t key, std::string_view value);

  const uint32_t chunkSize_;
  const size_t areaChunks_, journalChunks_;
  const MakeChunk makeChunk_;

  std::array<std::vector<uint64_t>, 2> areas_;
  size_t area_ = 0, chunksUsed_ = 0;
  uint64_t generation_ = 0;
  OpenChunk chunk_;
  std::weak_ptr<Region> firstChunk_;

  // A reader takes the records that are still there away from the stored totals. So that they are few, the
  // totals of earlier moments wait here until the oldest records are theirs.
  std::deque<Checkpoint> checkpoints_;
  Checkpoint stored_;
  size_t chunksToCheckpoint_;
};

}  // namespace commtrace
