#include "journal/journal.h"

#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <system_error>

#include "base/clock.h"

namespace commtrace {
namespace {

using format::ChunkHeader;
using format::Stream;

format::ChunkHeader& headerOf(const Region& chunk) { return *reinterpret_cast<ChunkHeader*>(chunk.data()); }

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
  if (!file_->mapped || file_->remote) {
    writer_ = WriteBehind::start(file_, options_.heartbeatPeriod);
  }
}

void Journal::end(format::State state, std::string_view message) {
  checkMapping();
  updateHeader([&](format::Header& fields) {
    fields.heartbeat = now();
    copyText(fields.message, message);
    format::publish(fields.state, state);
  });
  file_->writable = false;
  current_ = {};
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

size_t Journal::room(Stream stream) const {
  const OpenChunk& chunk = current_[static_cast<size_t>(stream)];
  return chunk.region ? chunkSize_ - sizeof(ChunkHeader) - chunk.used : 0;
}

bool Journal::makeRoom(Stream stream) {
  try {
    beginChunk(stream);
    return true;
  } catch (const std::exception& error) {
    if (file_->mapped) {
      // A write that ran out of space may have left part of a chunk behind.
      std::ignore = ftruncate(file_->descriptor, sizeof(format::Header) + chunks_ * chunkSize_);
    }
    stop(error.what());
    return false;
  }
}

char* Journal::reserve(Stream stream, size_t size) {
  if (!file_->writable || (room(stream) < size && !makeRoom(stream))) [[unlikely]] {
    return nullptr;
  }
  return current_[static_cast<size_t>(stream)].region->data() + chunkSize_ - room(stream);
}

void Journal::publish(Stream stream, const char* place, size_t size) {
  auto& [chunk, used] = current_[static_cast<size_t>(stream)];
  used += size;
  format::publish(headerOf(*chunk).used, used);
  // A chunk's header is written with each change to it.
  chunk->commit(place, size);
}

void Journal::beginChunk(Stream stream) {
  constexpr size_t kBacklog = 64 << 20;
  if (file_->unwritten.size() * chunkSize_ > kBacklog) {
    throw std::runtime_error("the file system has fallen 64 MiB behind");
  }
  const size_t index = static_cast<size_t>(stream);
  const size_t size = recordSize(stream);
  auto& [chunk, used] = current_[index];
  if (chunk && stream != Stream::Definitions) {
    const auto records = static_cast<uint32_t>(size ? used / size : 0);
    reusable_.push_back({chunk->offset(), stream, records, chunk});
  }
  const uint64_t offset = placeForChunk();
  // Not make_shared, whose memory the weak pointer above would keep.
  chunk.reset(new Region(file_, offset, chunkSize_));
  used = 0;
  chunks_ = std::max(chunks_, (offset - sizeof(format::Header)) / chunkSize_ + 1);

  ChunkHeader& fields = headerOf(*chunk);
  fields.serial = ++serial_;
  fields.firstId = size ? header().written[index - 1] : 0;
  format::publish(fields.stream, stream);
  chunk->commit(&fields, sizeof(fields));
  updateHeader([&](format::Header& file) { file.chunks = chunks_; });
}

uint64_t Journal::placeForChunk() {
  const uint64_t end = sizeof(format::Header) + chunks_ * chunkSize_;
  if (end + chunkSize_ <= options_.maxSize) {
    return end;
  }
  if (reusable_.empty()) {
    throw std::runtime_error("the size limit is too small for this job's names and source lines");
  }
  const FullChunk oldest = std::move(reusable_.front());
  reusable_.pop_front();
  if (const auto region = oldest.region.lock()) {
    region->retire();
  }
  if (oldest.records > 0) {
    const size_t index = static_cast<size_t>(oldest.stream) - 1;
    updateHeader([&](format::Header& file) { file.dropped[index] += oldest.records; });
  }
  return oldest.offset;
}

void Journal::writeFragments(Stream stream, uint16_t kind, int64_t key, std::string_view value) {
  using format::Fragment;
  uint16_t flags = Fragment::kFirst;
  do {
    char* place = reserve(stream, sizeof(Fragment) + sizeof(int64_t));
    if (place == nullptr) {
      return;
    }
    const size_t length = value.copy(place + sizeof(Fragment), room(stream) - sizeof(Fragment));
    value.remove_prefix(length);
    flags |= value.empty() ? Fragment::kLast : 0;
    const Fragment fragment{static_cast<uint32_t>(length), kind, flags, key};
    std::memcpy(place, &fragment, sizeof(fragment));
    publish(stream, place, sizeof(Fragment) + (length + 7) / 8 * 8);
    flags = 0;
  } while (!value.empty());
}

}  // namespace commtrace
