#include "journal/region.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace commtrace {
namespace {

// Returns 0, or the error number.
int writeAll(int descriptor, const char* bytes, size_t size, uint64_t offset) {
  while (size > 0) {
    const ssize_t written = pwrite(descriptor, bytes, size, static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) {
      continue;
    }
    if (written <= 0) {
      return written < 0 ? errno : ENOSPC;
    }
    bytes += written;
    size -= written;
    offset += written;
  }
  return 0;
}

}  // namespace

File::~File() { close(descriptor); }

void File::flushIfRemote() const {
  struct statfs system{};
  if (fstatfs(descriptor, &system) != 0) {
    return;
  }
  switch (static_cast<uint32_t>(system.f_type)) {
    case BTRFS_SUPER_MAGIC:
    case EXT4_SUPER_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case 0x58465342:  // XFS, which older kernel headers do not name
      return;
    default:
      fdatasync(descriptor);
  }
}

Region::Region(std::shared_ptr<File> file, uint64_t offset, size_t size)
    : file_(std::move(file)), offset_(offset), buffer_(size) {
  // Writing zeros reserves space on every file system, erases a reused chunk, and fills the page cache in
  // one call, which makes the first store to each page cheaper.
  if (const int error = writeAll(file_->descriptor, buffer_.data(), size, offset)) {
    throw std::system_error(error, std::generic_category());
  }
  data_ = buffer_.data();
  if (!file_->mappable) {
    return;
  }
  const uint64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* mapping = mmap(nullptr, lead + size, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor,
                       static_cast<off_t>(offset - lead));
  if (mapping == MAP_FAILED) {
    file_->mappable = false;
    return;
  }
  mapping_ = mapping;
  mappingSize_ = lead + size;
  data_ = static_cast<char*>(mapping) + lead;
  buffer_ = std::vector<char>();
#ifdef MADV_POPULATE_WRITE
  madvise(mapping_, mappingSize_, MADV_POPULATE_WRITE);
#endif
}

Region::~Region() {
  if (mapping_ != nullptr) {
    munmap(mapping_, mappingSize_);
  }
}

void Region::writeBack(const void* start, size_t size) const {
  const char* bytes = static_cast<const char*>(start);
  // The space is reserved, so a failure here is the file system's own, and the next chunk will report it.
  writeAll(file_->descriptor, bytes, size, offset_ + (bytes - data_));
}

}  // namespace commtrace
