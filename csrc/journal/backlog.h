// The records of one stream that have been written and not yet counted. It keeps their chunks in memory.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "journal/format.h"
#include "journal/region.h"

namespace commtrace {

template <class Record>
class Backlog {
 public:
  explicit Backlog(uint32_t chunkSize)
      : perChunk_((chunkSize - sizeof(format::ChunkHeader)) / sizeof(Record)) {}

  void add(std::shared_ptr<Region> chunk) {
    if (place_ == perChunk_) {
      chunks_.pop_front();
      place_ = 0;
    }
    chunks_.push_back(std::move(chunk));
  }

  // The id of the next record to be counted.
  int64_t next() const { return next_; }
  // Null if there is none.
  const Record* oldest() const {
    return chunks_.empty() || place_ >= published() ? nullptr : recordsIn(*chunks_.front()) + place_;
  }

  // Hands records to `count` in order, until one is not `isSettled`, which is told whether it may still
  // change. One that is below `forced`, or holds up too many, is counted as it is. If it is not `isOver`, it
  // is marked for the reader.
  void drain(int64_t forced, auto&& isSettled, auto&& isOver, auto&& count) {
    for (; !chunks_.empty(); chunks_.pop_front(), place_ = 0) {
      Region& chunk = *chunks_.front();
      const bool isOpen = chunks_.size() == 1;
      // Any other owner is a Slot.
      const bool mayChange = chunks_.front().use_count() > 1 + isOpen + chunk.isListed();
      const bool canWait = chunks_.size() <= kMostChunks;
      for (const size_t end = published(); place_ < end; ++place_, ++next_) {
        Record& record = recordsIn(chunk)[place_];
        if (canWait && next_ >= forced && !isSettled(record, mayChange)) {
          return;
        }
        if (!isOver(record)) [[unlikely]] {
          record.flags |= format::kUntimed;
          chunk.commit(&record, sizeof(record));
        }
        count(record, next_);
      }
      if (isOpen) {
        return;
      }
    }
  }

 private:
  static constexpr size_t kMostChunks = 64;

  static Record* recordsIn(const Region& chunk) {
    return reinterpret_cast<Record*>(chunk.data() + sizeof(format::ChunkHeader));
  }
  // In the oldest chunk. Another process can overwrite its count.
  size_t published() const {
    const auto& header = *reinterpret_cast<const format::ChunkHeader*>(chunks_.front()->data());
    return std::min<size_t>(header.used / sizeof(Record), perChunk_);
  }

  const size_t perChunk_;
  std::deque<std::shared_ptr<Region>> chunks_;
  size_t place_ = 0;
  int64_t next_ = 0;
};

}  // namespace commtrace
