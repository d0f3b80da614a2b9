#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace jaxops {

// An index as it was loaded. Widening it has to wait for the load, so that is left to its first
// use.
struct LoadedIndex {
  int32_t low;
  int32_t high;
  bool is_64_bit;

  JAXOPS_HOST_DEVICE operator int64_t() const {
    const uint32_t top = is_64_bit ? high : low >> 31;
    return uint64_t{top} << 32 | static_cast<uint32_t>(low);
  }
};

// An int32 or int64 array, little-endian. An index is read once a row, so choosing its width at run
// time costs little and halves the number of kernels.
struct IndexArray {
  const void* data = nullptr;
  bool is_64_bit = false;

  constexpr IndexArray() = default;
  explicit IndexArray(const int32_t* values) : data(values) {}
  explicit IndexArray(const int64_t* values) : data(values), is_64_bit(true) {}

  JAXOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  JAXOPS_HOST_DEVICE const int32_t* LowHalf(int64_t i) const {
    return static_cast<const int32_t*>(data) + (i << is_64_bit);
  }

  JAXOPS_HOST_DEVICE LoadedIndex Load(int64_t i) const {
    const int32_t* low = LowHalf(i);
    return {low[0], is_64_bit ? low[1] : 0, is_64_bit};
  }

  JAXOPS_HOST_DEVICE int64_t operator[](int64_t i) const { return Load(i); }
};

}  // namespace jaxops
