#include "causes/tensor_ids.h"

#include <cstring>

#include "base/maps.h"

namespace commtrace {
namespace {

// What a digest reads in one place.
using Piece = std::array<uint64_t, 8>;

bool hasPlainStorage(const at::Tensor& tensor) {
  // Not layout(), which a subclass may answer in Python. Sparse and undefined tensors have no storage.
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return C10_LIKELY(impl.unsafe_storage() && !impl.is_nested() && !impl.has_symbolic_sizes_strides());
}

}  // namespace

int64_t TensorIds::of(const Lock&, const at::Tensor& tensor) {
  if (!hasPlainStorage(tensor)) [[unlikely]] {
    return -1;
  }
  // Past any override of a subclass, which would run Python.
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  uint64_t view = mixHash(static_cast<uint64_t>(tensor.scalar_type()) << 56, impl.storage_offset_default());
  const c10::IntArrayRef sizes = impl.sizes_default(), strides = impl.strides_default();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    view = mixHash(mixHash(view + 1, sizes[dim]), strides[dim]);
  }
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  const Key key{storage, view};
  for (const Entry& entry : young_) {
    if (entry.key == key) {
      return entry.id;
    }
  }
  // Its strong references count as one weak one, and ours as another. With no third, it is not in the table.
  auto weak = c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
  if (const Entry* old = weak.weak_use_count() > 2 ? findOld(key) : nullptr) {
    return old->id;
  }
  const auto free = std::ranges::find_if(young_, [](const Entry& entry) { return entry.storage.expired(); });
  (free != young_.end() ? *free : keepOldest()) = Entry{key, std::move(weak), next_};
  return next_++;
}

const TensorIds::Entry* TensorIds::findOld(const Key& key) const { return valueOf(entries_, key); }

TensorIds::Entry& TensorIds::keepOldest() {
  if (entries_.size() >= sweepAt_) {
    std::erase_if(entries_, [](const auto& pair) { return pair.second.storage.expired(); });
    // Ever new views of one long-lived buffer would otherwise pile up. Ids are still never reused.
    if (entries_.size() >= (1 << 15)) {
      entries_.clear();
    }
    sweepAt_ = 2 * entries_.size() + 64;
  }
  Entry& oldest = *std::ranges::min_element(young_, {}, &Entry::id);
  entries_.emplace(Key(oldest.key), std::move(oldest));
  return oldest;
}

uint32_t digestOf(const at::Tensor& tensor) {
  if (!hasPlainStorage(tensor) || tensor.key_set().has(c10::DispatchKey::Python) || !tensor.is_cpu()) {
    return 0;
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::IntArrayRef sizes = impl.sizes_default(), strides = impl.strides_default();
  size_t extent = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    extent += (sizes[dim] - 1) * strides[dim];
  }
  const size_t itemSize = impl.itemsize();
  const size_t start = impl.storage_offset_default() * itemSize;
  const size_t size = extent * itemSize;
  const auto* bytes = static_cast<const char*>(impl.unsafe_storage().data());
  // FSDP shrinks the storage of tensors that are still alive.
  if (impl.numel_default() == 0 || bytes == nullptr || start + size > impl.unsafe_storage().nbytes())
      [[unlikely]] {
    return 0;
  }
  bytes += start;
  uint64_t hash = size;
  if (size < sizeof(Piece)) [[unlikely]] {
    hash = BytesHash()({bytes, size});
  } else {
    constexpr size_t kPieces = 16;
    const size_t last = size - sizeof(Piece);
    const size_t gap = std::max((last + kPieces - 2) / (kPieces - 1), sizeof(Piece));
    for (size_t offset = 0; offset < last + gap; offset += gap) {
      Piece piece;
      std::memcpy(&piece, bytes + std::min(offset, last), sizeof(piece));
      hash = mixHash(hash, WordsHash()(piece));
    }
  }
  return static_cast<uint32_t>(hash >> 32) | 1;
}

}  // namespace commtrace
