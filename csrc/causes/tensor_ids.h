// Numbers tensors by the data that they view. It holds storages weakly, which frees their memory but keeps
// their addresses from being reused. Tensors themselves cannot be held even weakly: torch.utils.swap_tensors,
// and so Module.to() on DTensor parameters, refuses those that are.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <unordered_map>
#include <utility>

#include "base/lock.h"

namespace commtrace {

class TensorIds {
 public:
  // -1 for a tensor without storage.
  COMMTRACE_HOT int64_t of(const Lock&, const at::Tensor& tensor);
  // The first of that many ids, which no tensor will get.
  int64_t reserve(const Lock&, int64_t count) { return std::exchange(next_, next_ + count); }

 private:
  struct Key {
    const void* storage;
    uint64_t view;
    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    size_t operator()(const Key& key) const { return reinterpret_cast<uintptr_t>(key.storage) ^ key.view; }
  };

  struct Entry {
    Key key{};
    c10::weak_intrusive_ptr<c10::StorageImpl> storage{c10::intrusive_ptr<c10::StorageImpl>()};
    int64_t id = -1;
  };

  COMMTRACE_APART const Entry* findOld(const Key& key) const;
  // Returns the young place that it has freed.
  COMMTRACE_APART Entry& keepOldest();

  // Most tensors die young. Their places here are soon free again, and they never cost an allocation.
  std::array<Entry, 4> young_;
  std::unordered_map<Key, Entry, KeyHash> entries_;
  int64_t next_ = 0;
  size_t sweepAt_ = 64;
};

// A hash of a CPU tensor's bytes, or of an even sample of a large one's; 0 elsewhere. It shows changes that
// version counters miss, such as those made by foreach operators or through `.data`.
uint32_t digestOf(const at::Tensor& tensor);

}  // namespace commtrace
