#include "journal/journal.h"

#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <system_error>

#include "base/clock.h"

namespace commtrace {
namespace {

using format::Stream;

// Small limits get small chunks, so that dropping one gives up little.
uint32_t chunkSizeFor(uint64_t maxSize) {
  constexpr uint64_t kUnit = 4096;
  return static_cast<uint32_t>(std::clamp<uint64_t>(maxSize / 32 / kUnit, 1, 8) * kUnit);
}

// Zero for the streams of fragments.
size_t recordSize(Stream stream) {
  switch (stream) {
    case Stream::Collectives:
      return sizeof(format::Collective);
    case Stream::Redistributions:
      return sizeof(format::Redistribution);
    case Stream::Steps:
      return sizeof(format::Step);
    case Stream::Replays:
      return sizeof(format::Replay);
    case Stream::StreamWaits:
      return sizeof(format::StreamWait);
    case Stream::Spans:
      return sizeof(format::Span);
    case Stream::Samples:
      return sizeof(format::Sample);
    default:
      return 0;
  }
}

template <size_t Size>
void copyText(char (&field)[Size], std::string_view text) {
  field[text.copy(field, Size - 1)] = '\0';
}

}  // namespace

Journal::Journal(int descriptor, JournalOptions options)
    : options_(std::move(options)),
      file_(std::make_shared<File>(descriptor, options_.path, options_.mappable)),
      headerRegion_(std::make_shared<Region>(file_, 0, sizeof(format::Header))),
      chunkSize_(chunkSizeFor(options_.maxSize)) {
  if (file_->mapped) {
    Mapping::keepHandlerFirst();
  }
  format::Header& fields = header();
  fields.version = format::kVersion;
  fields.chunkSize = chunkSize_;
  fields.rank = fields.worldSize = -1;
  fields.start = fields.heartbeat = now();
  fields.startUnix = readClock(CLOCK_REALTIME);
  fields.heartbeatPeriod = options_.heartbeatPeriod;
  fields.stallAfter = options_.stallAfter;
  fields.maxSize = options_.maxSize;
  copyText(fields.process, options_.process);
  std::memcpy(fields.magic, format::kMagic, sizeof(format::kMagic));
  if (const int error = file_->mapped ? 0 : file_->write(headerRegion_->takeChanges().second, 0)) {
    throw std::system_error(error, std::generic_category());
  }
  if (History::chunksFor(options_.maxSize, chunkSize_) > 0) {
    history_ =
        std::make_unique<History>(options_.maxSize, chunkSize_, fields.start, fields.startUnix - fields.start,
                                  [this](std::optional<uint64_t> offset) { return makeChunk(offset); });
  }
  if (!file_->mapped || file_->remote) {
    writer_ = WriteBehind::start(file_, options_.heartbeatPeriod);
  }
}

template <class Work>
void Journal::attempt(Work&& work) {
  try {
    if (file_->writable) {
      work();
    }
  } catch (const std::exception& error) {
    if (file_->mapped) {
      // A write that ran out of space may have left part of a chunk behind.
      std::ignore = ftruncate(file_->descriptor, sizeof(format::Header) + chunks_ * chunkSize_);
    }
    // The history may be half changed, so it is not saved. What it has stored stays true.
    file_->warn(error.what());
    close(format::State::Stopped, error.what());
  }
}

void Journal::end(format::State state, std::string_view message) {
  checkMapping();
  preserve(counts());
  close(state, message);
}

void Journal::close(format::State state, std::string_view message) {
  updateHeader([&](format::Header& fields) {
    fields.heartbeat = now();
    copyText(fields.message, message);
    format::publish(fields.state, state);
  });
  file_->writable = false;
  current_ = {};
  history_.reset();
}

void Journal::stop(std::string_view reason) {
  if (file_->writable) {
    file_->warn(reason);
    end(format::State::Stopped, reason);
  }
}

void Journal::checkMapping() {
  if (!file_->mapped) {
    return;
  }
  Mapping::keepHandlerFirst();
  // A file that has been cut and has grown again gives no fault, and reads as zeros.
  if (file_->faulted || (file_->writable && !std::ranges::equal(header().magic, format::kMagic))) {
    file_->writable = false;
    file_->warn(File::kTruncated);
  }
}

void Journal::attach(format::Attachment kind, int64_t key, std::string_view value) {
  writeFragments(Stream::Attachments, static_cast<uint16_t>(kind), key, value);
  if (history_) {
    attempt([&] { history_->ledger.attached(kind, key, value); });
  }
}

void Journal::attachEvent(const std::string& subject, int64_t time, const std::string& value) {
  attempt([&] { events_.keep(subject, time, value); });
  attach(format::Attachment::Event, time, value);
}

void Journal::define(format::Definition kind, int64_t key, std::string_view value) {
  writeFragments(Stream::Definitions, static_cast<uint16_t>(kind), key, value);
  if (history_) {
    attempt([&] { history_->ledger.catalogue.define(kind, key, value); });
  }
}

void Journal::summarise(const format::Step& step) {
  if (history_) {
    attempt([&] { history_->ledger.stepEnded(step); });
  }
}

void Journal::summarise(const format::Span& span) {
  if (history_) {
    attempt([&] { history_->ledger.spanEnded(span); });
  }
}

void Journal::preserve(const Counts& forced) {
  events_.rewriteDropped(
      [&](int64_t time, std::string_view value) { attach(format::Attachment::Event, time, value); });
  attempt([&] {
    if (history_ && !history_->save(forced)) {
      giveUpHistory();
    }
  });
}

void Journal::giveUpHistory() {
  for (const uint64_t offset : history_->erase()) {
    reusable_.push_front({offset, Stream::History, 0, {}, {}});
  }
  history_.reset();
}

Counts Journal::counts() const {
  return {nextId<format::Collective>(), nextId<format::Redistribution>(), nextId<format::Replay>(),
          nextId<format::StreamWait>()};
}

bool Journal::makeRoom(Stream stream) {
  attempt([&] { beginChunk(stream); });
  return current_[static_cast<size_t>(stream)].region && file_->writable;
}

char* Journal::reserve(Stream stream, size_t size) {
  const OpenChunk& chunk = current_[static_cast<size_t>(stream)];
  if (!file_->writable || (chunk.room() < size && !makeRoom(stream))) [[unlikely]] {
    return nullptr;
  }
  return chunk.end();
}

void Journal::beginChunk(Stream stream) {
  constexpr size_t kBacklog = 64 << 20;
  if (file_->unwritten.size() * chunkSize_ > kBacklog) {
    throw std::runtime_error("the file system has fallen 64 MiB behind");
  }
  const size_t index = static_cast<size_t>(stream);
  const size_t size = recordSize(stream);
  OpenChunk& chunk = current_[index];
  if (chunk.region && stream != Stream::Definitions) {
    const auto records = static_cast<uint32_t>(size ? chunk.used / size : 0);
    reusable_.push_back({chunk.region->offset(), stream, records, chunk.region, counts()});
    if (history_) {
      history_->chunkFinished();
    }
  }
  chunk.begin(makeChunk(placeForChunk()), chunkSize_, stream, ++serial_,
              size ? header().written[index - 1] : 0);
  if (stream == Stream::Attachments) {
    events_.chunkBegun();
  }
  if (history_) {
    history_->ledger.chunkBegun(stream, chunk.region);
  }
}

std::shared_ptr<Region> Journal::makeChunk(std::optional<uint64_t> offset) {
  // Not make_shared, whose memory a weak pointer would keep.
  std::shared_ptr<Region> chunk(
      new Region(file_, offset.value_or(sizeof(format::Header) + chunks_ * chunkSize_), chunkSize_));
  if (!offset) {
    updateHeader([chunks = ++chunks_](format::Header& file) { file.chunks = chunks; });
  }
  return chunk;
}

std::optional<uint64_t> Journal::placeForChunk() {
  const uint64_t wanted = chunks_ + 1 + (history_ ? history_->reserved() : 0);
  if (sizeof(format::Header) + wanted * chunkSize_ <= options_.maxSize) {
    return std::nullopt;
  }
  if (history_ && (reusable_.empty() || !history_->cover(reusable_.front().moment))) {
    giveUpHistory();
    return placeForChunk();
  }
  if (reusable_.empty()) {
    throw std::runtime_error("the size limit is too small for this job's names and source lines");
  }
  const FullChunk oldest = std::move(reusable_.front());
  reusable_.pop_front();
  if (const auto region = oldest.region.lock()) {
    region->retire();
  }
  if (oldest.stream == Stream::Attachments) {
    events_.chunkDropped();
  }
  if (oldest.records > 0) {
    const size_t index = static_cast<size_t>(oldest.stream) - 1;
    updateHeader([&](format::Header& file) { file.dropped[index] += oldest.records; });
  }
  return oldest.offset;
}

void Journal::writeFragments(Stream stream, uint16_t kind, int64_t key, std::string_view value) {
  for (bool isFirst = true; (isFirst || !value.empty()) && reserve(stream, OpenChunk::kLeastFragment);
       isFirst = false) {
    current_[static_cast<size_t>(stream)].writeFragment(kind, key, value, isFirst);
  }
}

}  // namespace commtrace
