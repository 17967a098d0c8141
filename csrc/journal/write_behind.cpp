#include "journal/write_behind.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <tuple>
#include <utility>

#include "base/clock.h"
#include "base/lock.h"
#include "base/own_thread.h"
#include "journal/format.h"
#include "journal/region.h"

namespace commtrace {
namespace {

constexpr auto kWritePeriod = std::chrono::milliseconds(10);
constexpr auto kFileSystemPatience = std::chrono::seconds(10);

// A copy of one region's changes.
struct Change {
  // A process may be killed between any two writes, so the history goes first, since any other chunk may take
  // the place of records that only it has. Then comes what a record refers to, and the file's header, which
  // counts the rest, last.
  std::tuple<int, uint64_t, uint64_t> order() const {
    using format::Stream;
    constexpr Stream kFirst[] = {Stream::History, Stream::Definitions, Stream::Attachments,
                                 Stream::Redistributions, Stream::Collectives};
    if (!chunk) {
      return {INT32_MAX, 0, 0};
    }
    return {std::ranges::find(kFirst, chunk->stream) - kFirst, chunk->serial, chunk->firstId};
  }

  uint64_t offset;
  size_t begin;
  std::string bytes;
  std::optional<format::ChunkHeader> chunk;
};

Change copyChanges(Region& region) {
  const auto [begin, bytes] = region.takeChanges();
  Change change{region.offset(), begin, std::string(bytes), std::nullopt};
  if (region.offset() > 0) {
    change.chunk = *reinterpret_cast<const format::ChunkHeader*>(region.data());
    // A new chunk is marked unused until its body is there.
    std::fill_n(change.bytes.begin(), begin == 0 ? sizeof(format::ChunkHeader) : 0, '\0');
  }
  return change;
}

template <class Value>
std::string_view bytesOfValue(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

bool isIntact(const File& file, uint64_t leastSize) {
  char magic[sizeof(format::kMagic)] = {};
  struct stat status{};
  return fstat(file.descriptor, &status) == 0 && std::cmp_greater_equal(status.st_size, leastSize) &&
         pread(file.descriptor, magic, sizeof(magic), 0) == sizeof(magic) &&
         std::ranges::equal(magic, format::kMagic);
}

}  // namespace

std::shared_ptr<WriteBehind> WriteBehind::start(std::shared_ptr<File> file, int64_t syncPeriod) {
  std::shared_ptr<WriteBehind> writer(new WriteBehind(std::move(file)));
  std::thread([writer, syncPeriod] { writer->run(syncPeriod); }).detach();
  return writer;
}

void WriteBehind::run(int64_t syncPeriod) {
  beginOwnThread("commtrace-file");
  int64_t lastSync = now();
  for (bool more = true; more;) {
    std::unique_lock guard(mutex_);
    wanted_.wait_for(guard, kWritePeriod, [&] { return roundsWanted_ > roundsDone_; });
    const uint64_t round = roundsWanted_;
    guard.unlock();
    try {
      more = writeChanges();
    } catch (const std::bad_alloc&) {
      fail(ENOMEM);
    }
    if (file_->remote && (!more || now() - lastSync >= syncPeriod)) {
      fdatasync(file_->descriptor);
      lastSync = now();
    }
    guard.lock();
    roundsDone_ = more ? round : UINT64_MAX;
    written_.notify_all();
  }
}

bool WriteBehind::writeChanges() {
  std::vector<Change> changes;
  bool more = false;
  {
    const Lock lock;
    more = file_->writable;
    for (const auto& [offset, region] : std::exchange(file_->unwritten, {})) {
      changes.push_back(copyChanges(*region));
    }
  }
  if (!changes.empty() && !isIntact(*file_, endWritten_)) {
    return fail(0), false;
  }
  std::ranges::sort(changes, {}, &Change::order);
  for (const Change& change : changes) {
    int error = file_->write(change.bytes, change.offset + change.begin);
    if (change.chunk && error == 0) {
      error = file_->write(bytesOfValue(*change.chunk), change.offset);
    }
    if (error != 0) {
      // A write that ran out of space may have left part of a new chunk behind.
      struct stat status{};
      if (change.chunk && change.begin == 0 && fstat(file_->descriptor, &status) == 0) {
        const uint64_t extra = (status.st_size - sizeof(format::Header)) % change.bytes.size();
        std::ignore = ftruncate(file_->descriptor, status.st_size - extra);
      }
      return fail(error), false;
    }
    endWritten_ = std::max<uint64_t>(endWritten_, change.offset + change.begin + change.bytes.size());
    ++writes_;
  }
  return more;
}

// With 0, the file is no journal any more.
void WriteBehind::fail(int error) {
  {
    const Lock lock;
    file_->writable = false;
    file_->unwritten.clear();
  }
  const std::string reason =
      error != 0 ? std::generic_category().message(error) : std::string(File::kTruncated);
  file_->warn(reason);
  if (error != 0) {
    file_->write({reason.c_str(), reason.size() + 1}, offsetof(format::Header, message));
    file_->write(bytesOfValue(format::State::Stopped), offsetof(format::Header, state));
  }
}

bool WriteBehind::flush() {
  std::unique_lock guard(mutex_);
  const uint64_t round = ++roundsWanted_;
  wanted_.notify_one();
  for (uint64_t before = writes_;
       !written_.wait_for(guard, kFileSystemPatience, [&] { return roundsDone_ >= round; });) {
    if (std::exchange(before, writes_.load()) == writes_) {
      return false;
    }
  }
  return true;
}

}  // namespace commtrace
