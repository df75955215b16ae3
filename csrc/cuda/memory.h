// Vector loads and stores. A load from a mailbox polls until its data is there.
#pragma once

#include "cuda/worker.h"

namespace mpk {

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Words {
  u32 words[kBytes / 4];
};

template <class Vector>
MPK_INLINE Vector load_plain(const char* from) {
  Vector vector;
  if constexpr (Vector::kBytes == 1) {
    vector.words[0] = *reinterpret_cast<const u8*>(from);
  } else if constexpr (Vector::kBytes == 2) {
    vector.words[0] = *reinterpret_cast<const u16*>(from);
  } else {
    const auto loaded = *reinterpret_cast<const Words<Vector::kBytes>*>(from);
    MPK_UNROLL for (int word = 0; word < Vector::kWords; ++word) vector.words[word] = loaded.words[word];
  }
  return vector;
}

template <class Vector>
MPK_INLINE void store_plain(char* to, const Vector& vector) {
  if constexpr (Vector::kBytes == 1) {
    *reinterpret_cast<u8*>(to) = vector.words[0];
  } else if constexpr (Vector::kBytes == 2) {
    *reinterpret_cast<u16*>(to) = vector.words[0];
  } else {
    Words<Vector::kBytes> stored;
    MPK_UNROLL for (int word = 0; word < Vector::kWords; ++word) stored.words[word] = vector.words[word];
    *reinterpret_cast<Words<Vector::kBytes>*>(to) = stored;
  }
}

template <int kLanes, class T, Space kSpace, class Index>
MPK_INLINE auto load(Worker& w, Array<T, kSpace> array, Index index) {
  auto vector = pack_for<kLanes>(array);
  using Vector = decltype(vector);
  if constexpr (kSpace == Space::kMailbox) {
    w.wait_while([&] {
      ptx::load_relaxed<Vector::kBytes>(vector.words, array.address(index));
      return vector.has_unwritten();
    });
    return vector;
  } else {
    return load_plain<Vector>(array.address(index));
  }
}

template <class T, Space kSpace, class Index, class Vector>
MPK_INLINE void store(Array<T, kSpace> array, Index index, const Vector& vector) {
  if constexpr (kSpace == Space::kMailbox) {
    ptx::store_relaxed<Vector::kBytes>(array.address(index), vector.words);
  } else {
    store_plain(array.address(index), vector);
  }
}

// Combines the parts that the warps left for one element, always in the same order.
template <int kParts, int kStride, class Combiner, class T>
MPK_INLINE T total(Local<T> parts, int index) {
  if constexpr (kParts == 1) {
    return parts.data[index];
  } else {
    return Combiner::apply(total<kParts / 2, kStride, Combiner>(parts, index),
                           total<kParts / 2, kStride, Combiner>(parts, index + kParts / 2 * kStride));
  }
}

}  // namespace mpk
