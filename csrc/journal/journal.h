// Writes one journal. It knows nothing of torch or Python, and its caller does the locking.
#pragma once

#include <array>
#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "journal/chunk.h"
#include "journal/format.h"
#include "journal/history.h"
#include "journal/lasting_events.h"
#include "journal/region.h"
#include "journal/write_behind.h"

namespace commtrace {

// A published record, to be completed in place. It keeps its chunk mapped; other full chunks are unmapped,
// which is what keeps a rank's memory flat.
template <class Record>
struct Slot {
  // Does nothing once the record has been dropped or the journal has ended.
  template <class Change>
  void update(Change&& change) const {
    if (chunk && chunk->writable()) [[likely]] {
      change(*record);
      chunk->commit(record, sizeof(Record));
      chunk->file().progress += !format::isAside(Record::kStream);
    }
  }

  std::shared_ptr<Region> chunk;
  Record* record = nullptr;
  int64_t id = -1;
};

struct JournalOptions {
  std::string path;  // only for messages
  std::string process;
  uint64_t maxSize = 0;
  int64_t heartbeatPeriod = 0;
  int64_t stallAfter = 0;
  bool mappable = true;
};

class Journal {
 public:
  // Takes over the descriptor of an empty file. This is the only member that throws: after a failed write
  // the journal warns once, and ignores the rest.
  Journal(int descriptor, JournalOptions options);
  Journal(const Journal&) = delete;
  ~Journal() { file_->writable = false; }

  template <class Record>
  Slot<Record> append(const Record& record) {
    constexpr size_t stream = static_cast<size_t>(Record::kStream);
    if (format::isAside(Record::kStream) && options_.maxSize < kLeastSizeForAsides) {
      return {};
    }
    char* place = reserve(Record::kStream, sizeof(Record));
    if (place == nullptr) {
      return {};
    }
    std::memcpy(place, &record, sizeof(Record));
    current_[stream].publish(sizeof(Record));
    // Otherwise the next record's stores would miss the cache, and the lock's release would wait for them.
    __builtin_prefetch(place + sizeof(Record) + 64, 1);
    __builtin_prefetch(place + 2 * sizeof(Record), 1);
    uint64_t& written = header().written[stream - 1];
    const auto id = static_cast<int64_t>(written++);
    headerRegion_->commit(&written, sizeof(written));
    file_->progress += !format::isAside(Record::kStream);
    return {current_[stream].region, reinterpret_cast<Record*>(place), id};
  }

  template <class Record>
  int64_t nextId() const {
    return static_cast<int64_t>(header().written[static_cast<size_t>(Record::kStream) - 1]);
  }

  COMMTRACE_APART void attach(format::Attachment kind, int64_t key, std::string_view value);
  COMMTRACE_APART void define(format::Definition kind, int64_t key, std::string_view value);
  // A later event on the same `subject` takes this one's place among those that outlast the size limit.
  void attachEvent(const std::string& subject, int64_t time, const std::string& value);

  // The history counts other records by itself. It is told of these, since not all of them are appended.
  COMMTRACE_APART void summarise(const format::Step& step);
  COMMTRACE_APART void summarise(const format::Span& span);
  // Stores what must outlive the records. To be called now and then. Records before `forced` are counted
  // even if they have not ended.
  void preserve(const Counts& forced = {});

  template <class Change>
  void updateHeader(Change&& change) {
    if (file_->writable) {
      change(header());
      // Not the magic, whose loss shows a truncation: a write that is under way would put it back.
      headerRegion_->commit(&header().version,
                            offsetof(format::Header, process) - offsetof(format::Header, version));
    }
  }

  void end(format::State state, std::string_view message);
  // Ends the journal early, with a warning.
  COMMTRACE_RARE void stop(std::string_view reason);

  // Warns if a mapped file has been cut short. To be called now and then.
  void checkMapping();
  // As WriteBehind's, and so the one member to be called without the lock.
  bool flush() const { return !writer_ || writer_->flush(); }

  const JournalOptions& options() const { return options_; }
  const std::shared_ptr<File>& file() const { return file_; }

 private:
  // Each stream holds on to a chunk, and a smaller journal needs all of its own for the calls.
  static constexpr uint64_t kLeastSizeForAsides = 128 << 10;

  struct FullChunk {
    uint64_t offset;
    format::Stream stream;
    uint32_t records;
    std::weak_ptr<Region> region;
    // When it was finished. Its attachments, too, are those of earlier records.
    Counts moment;
  };

  format::Header& header() const { return *reinterpret_cast<format::Header*>(headerRegion_->data()); }
  Counts counts() const;
  char* reserve(format::Stream stream, size_t size);
  // Stops the journal if `work` throws.
  template <class Work>
  void attempt(Work&& work);
  void close(format::State state, std::string_view message);
  // False if the journal had to stop.
  COMMTRACE_RARE bool makeRoom(format::Stream stream);
  void beginChunk(format::Stream stream);
  // None for the end of the file.
  std::optional<uint64_t> placeForChunk();
  std::shared_ptr<Region> makeChunk(std::optional<uint64_t> offset);
  // For a journal that needs all of its chunks to go on.
  void giveUpHistory();
  void writeFragments(format::Stream stream, uint16_t kind, int64_t key, std::string_view value);

  JournalOptions options_;
  std::shared_ptr<File> file_;
  std::shared_ptr<Region> headerRegion_;
  std::shared_ptr<WriteBehind> writer_;
  uint32_t chunkSize_;
  uint64_t serial_ = 0;
  // No address or offset is worked out from the file's own counts, which another process can overwrite.
  uint64_t chunks_ = 0;
  std::array<OpenChunk, format::kStreams + 1> current_;
  std::deque<FullChunk> reusable_;
  std::unique_ptr<History> history_;
  LastingEvents events_{options_.maxSize / 64};
};

// The bytes of a row of numbers, as the value of an attachment or a definition.
template <class Row>
std::string_view bytesOf(const Row& row) {
  static_assert(sizeof(row[0]) == sizeof(int64_t));
  return {reinterpret_cast<const char*>(row.data()), row.size() * sizeof(int64_t)};
}

}  // namespace commtrace
