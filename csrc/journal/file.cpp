#include "journal/file.h"

#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <span>

namespace commtrace {
namespace {

constexpr uint32_t kBtrfs = 0x9123683e;
constexpr uint32_t kZfs = 0x2fc12fc1;

bool isOneOf(int descriptor, std::span<const uint32_t> fileSystems) {
  struct statfs system{};
  return fstatfs(descriptor, &system) == 0 &&
         std::ranges::count(fileSystems, static_cast<uint32_t>(system.f_type)) > 0;
}

// On these, a store to a mapped page can wait for a server, or fail: copy-on-write needs new space for each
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

constexpr uint32_t kLocal[] = {
    kBtrfs, kZfs, 0xef53 /* ext4 */, 0x58465342 /* XFS */, 0x01021994 /* tmpfs */, 0x794c7630 /* overlay */};

bool canBeMapped(int descriptor) {
  void* trial = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  return trial != MAP_FAILED && munmap(trial, 1) == 0;
}

}  // namespace

File::File(int descriptor, std::string path, bool mayBeMapped)
    : descriptor(descriptor),
      path(std::move(path)),
      remote(!isOneOf(descriptor, kLocal)),
      mapped(mayBeMapped && !isOneOf(descriptor, kUnsafeToMap) && canBeMapped(descriptor)) {}

File::~File() { close(descriptor); }

int File::write(std::string_view bytes, uint64_t offset) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) {
      continue;
    }
    if (written <= 0) {
      return written < 0 ? errno : ENOSPC;
    }
    bytes.remove_prefix(written);
    offset += written;
  }
  return 0;
}

int File::writeZeros(size_t size, uint64_t offset) const {
  // Never written, so its pages are all the kernel's one page of zeros, and reading them evicts little.
  static char zeros[1 << 15];
  int error = 0;
  for (size_t done = 0; done < size && error == 0; done += sizeof(zeros)) {
    error = write({zeros, std::min(sizeof(zeros), size - done)}, offset + done);
  }
  return error;
}

void File::warn(std::string_view reason) {
  if (!warned_.exchange(true)) {
    // Not a Python warning: a filter could turn that into an exception in the job.
    std::fprintf(stderr, "commtrace: warning: tracing to %s has stopped, and the job goes on: %.*s\n",
                 path.c_str(), static_cast<int>(reason.size()), reason.data());
  }
}

}  // namespace commtrace
