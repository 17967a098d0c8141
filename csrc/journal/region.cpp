#include "journal/region.h"

#include <algorithm>
#include <system_error>

namespace commtrace {

Region::Region(std::shared_ptr<File> file, uint64_t offset, size_t size)
    : file_(std::move(file)), offset_(offset), changedEnd_(size) {
  if (!file_->mapped) {
    buffer_.resize(size);
    data_ = buffer_.data();
    return;
  }
  // Writing zeros reserves space on every file system, erases a reused chunk, and fills the page cache in
  // one call, which makes the first store to each page cheaper.
  if (const int error = file_->writeZeros(size, offset)) {
    throw std::system_error(error, std::generic_category());
  }
  data_ = mapping_.emplace(*file_, offset, size).data();
}

void Region::noteChange(size_t begin, size_t size) {
  changedBegin_ = std::min(changedBegin_, begin);
  changedEnd_ = std::max(changedEnd_, begin + size);
  if (!std::exchange(listed_, true)) {
    file_->unwritten[offset_] = shared_from_this();
  }
}

std::pair<size_t, std::string_view> Region::takeChanges() {
  listed_ = false;
  taken_ = true;
  const size_t begin = std::exchange(changedBegin_, buffer_.size());
  return {begin, {data_ + begin, std::exchange(changedEnd_, 0) - begin}};
}

}  // namespace commtrace
