#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <unordered_map>

namespace commtrace {

inline uint64_t mixHash(uint64_t hash, uint64_t word) {
  const auto product = static_cast<unsigned __int128>(hash ^ word) * 0x9e3779b97f4a7c15;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

struct BytesHash {
  using is_transparent = void;

  size_t operator()(std::string_view bytes) const {
    uint64_t hash = bytes.size();
    uint64_t word = 0;
    for (; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
      std::memcpy(&word, bytes.data(), sizeof(word));
      hash = mixHash(hash + 1, word);
    }
    for (const char byte : bytes) {
      word = word << 8 | static_cast<uint8_t>(byte);
    }
    return mixHash(hash, word);
  }
};

// Looked up by a view, so that a hit allocates nothing.
template <class Value>
using BytesMap = std::unordered_map<std::string, Value, BytesHash, std::equal_to<>>;

// The last answer of a lookup. Between two collectives, Python pushes our tables out of the processor's
// caches, so one of these beside data that is read anyway saves most of a lookup's cost.
template <size_t Words, class Value>
struct LastAnswer {
  using Key = std::array<int64_t, Words>;

  Key key{-1};
  Value value{};
};

}  // namespace commtrace
