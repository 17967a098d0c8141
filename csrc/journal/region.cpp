#include "journal/region.h"

#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>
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

int writeZeros(int descriptor, size_t size, uint64_t offset) {
  // Never written, so its pages are all the kernel's one page of zeros, and reading them evicts little.
  static char zeros[1 << 15];
  int error = 0;
  for (size_t done = 0; done < size && error == 0; done += sizeof(zeros)) {
    error = writeAll(descriptor, zeros, std::min(sizeof(zeros), size - done), offset + done);
  }
  return error;
}

constexpr uint32_t kBtrfs = 0x9123683e;
constexpr uint32_t kZfs = 0x2fc12fc1;

bool isOneOf(int descriptor, std::span<const uint32_t> fileSystems) {
  struct statfs system{};
  return fstatfs(descriptor, &system) == 0 &&
         std::ranges::count(fileSystems, static_cast<uint32_t>(system.f_type)) > 0;
}

// On these, a store to a mapped page can fail, and that is a SIGBUS: copy-on-write needs new space for each
// rewrite, and another host can remove a network file.
constexpr uint32_t kUnsafeToMap[] = {kBtrfs,
                                     kZfs,
                                     0x6969 /* NFS */,
                                     0xff534d42 /* CIFS */,
                                     0xfe534d42 /* SMB2 */,
                                     0x0bd00bd0 /* Lustre */,
                                     0x47504653 /* GPFS */,
                                     0x00c36400 /* Ceph */,
                                     0x19830326 /* BeeGFS */,
                                     0x18031977 /* Weka */,
                                     0x65735546 /* FUSE */};

}  // namespace

File::File(int descriptor, bool mappable)
    : descriptor(descriptor), mappable(mappable && !isOneOf(descriptor, kUnsafeToMap)) {}

File::~File() { close(descriptor); }

void File::flushIfRemote() const {
  constexpr uint32_t kLocal[] = {
      kBtrfs,    kZfs, 0xef53 /* ext4 */, 0x58465342 /* XFS */, 0x01021994 /* tmpfs */,
      0x794c7630 /* overlay */};
  if (!isOneOf(descriptor, kLocal)) {
    fdatasync(descriptor);
  }
}

Region::Region(std::shared_ptr<File> file, uint64_t offset, size_t size)
    : file_(std::move(file)), offset_(offset) {
  // Writing zeros reserves space on every file system, erases a reused chunk, and fills the page cache in
  // one call, which makes the first store to each page cheaper.
  if (const int error = writeZeros(file_->descriptor, size, offset)) {
    throw std::system_error(error, std::generic_category());
  }
  const uint64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* mapping = file_->mappable ? mmap(nullptr, lead + size, PROT_READ | PROT_WRITE, MAP_SHARED,
                                         file_->descriptor, static_cast<off_t>(offset - lead))
                                  : MAP_FAILED;
  if (mapping == MAP_FAILED) {
    file_->mappable = false;
    buffer_.resize(size);
    data_ = buffer_.data();
    return;
  }
  mapping_ = mapping;
  mappingSize_ = lead + size;
  data_ = static_cast<char*>(mapping) + lead;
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
