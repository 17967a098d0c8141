// A file, and windows onto it that are written as memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/hot_path.h"

namespace commtrace {

struct File {
  File(int descriptor, bool mappable);
  File(const File&) = delete;
  ~File();

  // Pushes written pages to a network file system's server, so that other hosts see them. It can block.
  void flushIfRemote() const;

  const int descriptor;
  bool mappable;
  // False once the journal has ended, and in a forked child. Regions may live on, but must not be written.
  bool writable = true;
  // Counts changes to records, so that a stall can be seen.
  uint64_t progress = 0;
};

class Region {
 public:
  // Reserves the disk space first, or throws std::system_error: a store to an unbacked page is a SIGBUS.
  Region(std::shared_ptr<File> file, uint64_t offset, size_t size);
  Region(const Region&) = delete;
  ~Region();

  char* data() const { return data_; }
  File& file() const { return *file_; }
  uint64_t offset() const { return offset_; }

  bool writable() const { return !retired_ && file_->writable; }
  // Its place in the file is about to be reused.
  void retire() { retired_ = true; }

  // To be called after each change. Only a file that is not mapped has anything to do.
  void commit(const void* start, size_t size) const {
    if (mapping_ == nullptr) {
      writeBack(start, size);
    }
  }

 private:
  COMMTRACE_RARE void writeBack(const void* start, size_t size) const;

  std::shared_ptr<File> file_;
  uint64_t offset_;
  char* data_ = nullptr;
  void* mapping_ = nullptr;
  size_t mappingSize_ = 0;
  std::vector<char> buffer_;
  bool retired_ = false;
};

}  // namespace commtrace
