// A window onto a file that is written as memory: a mapping, or else a buffer that another thread writes out.
#pragma once

#include <optional>
#include <vector>

#include "base/hot_path.h"
#include "journal/mapping.h"

namespace commtrace {

class Region : public std::enable_shared_from_this<Region> {
 public:
  // A mapping's disk space is reserved first. Throws std::system_error.
  Region(std::shared_ptr<File> file, uint64_t offset, size_t size);
  Region(const Region&) = delete;

  char* data() const { return data_; }
  File& file() const { return *file_; }
  uint64_t offset() const { return offset_; }

  bool writable() const { return !retired_ && file_->writable; }
  // Its place in the file is about to be reused.
  void retire() { retired_ = true; }

  // To be called after each change. Only a buffer has anything to do.
  void commit(const void* start, size_t size) {
    if (!mapping_) {
      noteChange(static_cast<const char*>(start) - data_, size);
    }
  }

  // Whether its file holds on to it for changes that are only in memory, and whether that is all of it.
  bool isListed() const { return listed_; }
  bool isUnwritten() const { return !mapping_ && !taken_; }

  // The offset and the bytes of a buffer's changes since the last call. At first, that is all of it.
  std::pair<size_t, std::string_view> takeChanges();

 private:
  COMMTRACE_APART void noteChange(size_t begin, size_t size);

  std::shared_ptr<File> file_;
  uint64_t offset_;
  char* data_ = nullptr;
  bool retired_ = false;
  std::optional<Mapping> mapping_;
  std::vector<char> buffer_;
  size_t changedBegin_ = 0, changedEnd_;
  bool listed_ = false, taken_ = false;
};

}  // namespace commtrace
