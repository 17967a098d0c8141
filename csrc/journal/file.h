// A journal's file, and whether it can still be written.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace commtrace {

class Region;

struct File {
  // Takes over the descriptor. `path` is only for messages.
  File(int descriptor, std::string path, bool mayBeMapped);
  File(const File&) = delete;
  ~File();

  // These two return 0, or the error number.
  int write(std::string_view bytes, uint64_t offset) const;
  int writeZeros(size_t size, uint64_t offset) const;

  // Says, only the first time, that the tracing has stopped.
  void warn(std::string_view reason);

  static constexpr std::string_view kTruncated =
      "the file was truncated or overwritten, or could not be written";

  const int descriptor;
  const std::string path;
  // Other hosts see its pages only once they have been pushed to its server.
  const bool remote;
  const bool mapped;
  // False once the journal has ended, and in a forked child. Regions may live on, but must not be written.
  std::atomic<bool> writable{true};
  // A store to one of its mappings has failed.
  std::atomic<bool> faulted{false};

  // The rest is guarded by the tracer's lock.
  // Counts changes to records, so that a stall can be seen.
  uint64_t progress = 0;
  // If it is not mapped, the regions with changes that are only in memory, by their offsets.
  std::map<uint64_t, std::shared_ptr<Region>> unwritten;

 private:
  std::atomic<bool> warned_{false};
};

}  // namespace commtrace
