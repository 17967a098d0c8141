#include "causes/tensor_ids.h"

#include <cstring>

#include "bytes_map.h"

namespace commtrace {
namespace {

bool hasPlainStorage(const at::Tensor& tensor) {
  // Not layout(), which a subclass may answer in Python. Sparse tensors have no storage.
  return tensor.defined() && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

}  // namespace

int64_t TensorIds::of(const Lock&, const at::Tensor& tensor) {
  if (!hasPlainStorage(tensor)) {
    return -1;
  }
  // Past any override of a subclass, which would run Python.
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  uint64_t view = mixHash(static_cast<uint64_t>(tensor.scalar_type()) << 56, impl.storage_offset_default());
  for (const c10::IntArrayRef extents : {impl.sizes_default(), impl.strides_default()}) {
    for (const int64_t extent : extents) {
      view = mixHash(view + 1, extent);
    }
  }
  const Key key{impl.unsafe_storage().unsafeGetStorageImpl(), view};
  for (const Entry& entry : young_) {
    if (entry.key == key) {
      return entry.id;
    }
  }
  // Its strong references count as one weak one, and ours as another. With no third, it is not in the table.
  auto weak = impl.unsafe_storage().getWeakStorageImpl();
  if (weak.weak_use_count() > 2) {
    if (const auto found = entries_.find(key); found != entries_.end()) {
      return found->second.id;
    }
  }
  auto place = std::ranges::find_if(young_, [](const Entry& entry) { return entry.storage.expired(); });
  if (place == young_.end()) {
    place = std::ranges::min_element(young_, {}, &Entry::id);
    keep(std::move(*place));
  }
  *place = {key, std::move(weak), next_};
  return next_++;
}

void TensorIds::keep(Entry entry) {
  if (entries_.size() >= sweepAt_) {
    std::erase_if(entries_, [](const auto& pair) { return pair.second.storage.expired(); });
    // Ever new views of one long-lived buffer would otherwise pile up. Ids are still never reused.
    if (entries_.size() >= (1 << 15)) {
      entries_.clear();
    }
    sweepAt_ = 2 * entries_.size() + 64;
  }
  const Key key = entry.key;
  entries_.emplace(key, std::move(entry));
}

uint32_t digestOf(const at::Tensor& tensor) {
  if (!hasPlainStorage(tensor) || tensor.key_set().has(c10::DispatchKey::Python) || !tensor.is_cpu() ||
      tensor.numel() == 0) {
    return 0;
  }
  size_t extent = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    extent += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const size_t start = tensor.storage_offset() * tensor.itemsize();
  const size_t size = extent * tensor.itemsize();
  const auto* bytes = static_cast<const char*>(tensor.storage().data());
  // FSDP shrinks the storage of tensors that are still alive.
  if (bytes == nullptr || start + size > tensor.storage().nbytes()) {
    return 0;
  }
  constexpr size_t kPieces = 16;
  constexpr size_t kPieceSize = 64;
  const size_t gap = size > kPieces * kPieceSize ? (size - kPieceSize) / (kPieces - 1) : kPieceSize;
  uint64_t hash = size;
  for (size_t piece = 0; piece < kPieces && piece * gap < size; ++piece) {
    uint64_t words[kPieceSize / sizeof(uint64_t)] = {};
    std::memcpy(words, bytes + start + piece * gap, std::min(kPieceSize, size - piece * gap));
    for (const uint64_t word : words) {
      hash = mixHash(hash + 1, word);
    }
  }
  return static_cast<uint32_t>(hash >> 32) | 1;
}

}  // namespace commtrace
