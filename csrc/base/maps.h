#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "base/mix_hash.h"

namespace commtrace {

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

struct WordsHash {
  template <size_t Count>
  size_t operator()(const std::array<uint64_t, Count>& words) const {
    return std::apply(
        [hash = uint64_t{0}](auto... word) mutable { return ((hash = mixHash(hash + 1, word)), ...); },
        words);
  }
};

// The first entry that a lookup comes to is nearly always the one.
struct LikelyEqual {
  template <class Key>
  bool operator()(const Key& first, const Key& second) const {
    return C10_LIKELY(first == second);
  }

  // std::array's own comparison calls memcmp.
  template <size_t Count>
  bool operator()(const std::array<uint64_t, Count>& first, const std::array<uint64_t, Count>& second) const {
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return C10_LIKELY(((first[Index] ^ second[Index]) | ...) == 0);
    }(std::make_index_sequence<Count>());
  }
};

// A hit reads one cache line, where std::unordered_map reads three. An insertion moves the other entries.
template <class Key, class Value>
using FlatMap = ska::flat_hash_map<Key, Value, std::hash<Key>, LikelyEqual>;

template <size_t Count, class Value>
using WordsMap = ska::flat_hash_map<std::array<uint64_t, Count>, Value, WordsHash, LikelyEqual>;

inline uint64_t wordOf(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

// Null if the map has no such key.
template <class Map>
auto* valueOf(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return C10_LIKELY(found != map.end()) ? &found->second : nullptr;
}

template <class Map, class Test>
void eraseIf(Map& map, Test&& test) {
  for (auto entry = map.begin(); entry != map.end();) {
    entry = test(entry->second) ? map.erase(entry) : std::next(entry);
  }
}

}  // namespace commtrace
