// The chunk that a stream is being written to.
#pragma once

#include <cstring>
#include <memory>
#include <string_view>

#include "journal/format.h"
#include "journal/region.h"

namespace commtrace {

struct OpenChunk {
  // The least room that a fragment needs.
  static constexpr size_t kLeastFragment = sizeof(format::Fragment) + sizeof(int64_t);

  format::ChunkHeader& header() const { return *reinterpret_cast<format::ChunkHeader*>(region->data()); }
  size_t room() const { return capacity - used; }
  char* end() const { return region->data() + sizeof(format::ChunkHeader) + used; }

  void begin(std::shared_ptr<Region> fresh, uint32_t size, format::Stream stream, uint64_t serial,
             uint64_t firstId) {
    *this = {std::move(fresh), 0, size - uint32_t{sizeof(format::ChunkHeader)}};
    header().serial = serial;
    header().firstId = firstId;
    format::publish(header().stream, stream);
    region->commit(&header(), sizeof(format::ChunkHeader));
  }

  // Makes the bytes that were put at the end a part of the body.
  void publish(size_t size) {
    const char* place = end();
    used += size;
    format::publish(header().used, used);
    // A chunk's header is written with each change to it.
    region->commit(place, size);
  }

  // Takes as much of `value` as fits.
  void writeFragment(uint16_t kind, int64_t key, std::string_view& value, bool isFirst) {
    using format::Fragment;
    const size_t length = value.copy(end() + sizeof(Fragment), room() - sizeof(Fragment));
    value.remove_prefix(length);
    const uint16_t flags = (isFirst ? Fragment::kFirst : 0) | (value.empty() ? Fragment::kLast : 0);
    const Fragment fragment{static_cast<uint32_t>(length), kind, flags, key};
    std::memcpy(end(), &fragment, sizeof(fragment));
    publish(sizeof(Fragment) + (length + 7) / 8 * 8);
  }

  std::shared_ptr<Region> region;
  uint32_t used = 0, capacity = 0;
};

}  // namespace commtrace
