// Rounds a table's new values up or down at random, so that on average they are exact and small
// updates add up. jaxops/_src/primitives/rows/random_rounding.py gives the same bits.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace jaxops::rows {

// What the noise follows from, besides the place in the array. The layout is stored in exports.
struct NoiseOrigin {
  uint32_t step;
  uint32_t first_row, first_column;  // of this shard, in the whole table
};

// For one row of a half-precision table in one step.
template <DType kDType>
class RandomRounding {
  static constexpr bool kIsHalf = kDType == DType::kFloat16;
  static constexpr int kDroppedBits = kIsHalf ? 13 : 16;
  static constexpr uint32_t kColumnStride = 0x9e3779b9;  // 2^32 over the golden ratio

 public:
  RandomRounding() = default;
  JAXOPS_HOST_DEVICE RandomRounding(const NoiseOrigin& origin, uint32_t row)
      : key_(Mix(Mix(origin.step) + origin.first_row + row) + origin.first_column * kColumnStride) {
  }

  // A value of the table's dtype, unless `value` is past its largest or NaN.
  JAXOPS_HOST_DEVICE float operator()(float value, uint32_t column) const {
    const uint32_t noise = Stir(key_ + column * kColumnStride, 0x85ebca6b) >> (32 - kDroppedBits);
    const float size = fabsf(value);
    // Next to float16's least normal number, the last place is that of its subnormal ones.
    const float shift = kIsHalf && size < 0x1p-14f ? 0x1p-14f : 0;
    float rounded = kIsHalf ? size + shift : size;
    uint32_t bits;
    memcpy(&bits, &rounded, 4);
    bits = (bits + noise) >> kDroppedBits << kDroppedBits;
    memcpy(&rounded, &bits, 4);
    if (kIsHalf) rounded -= shift;
    return size < (kIsHalf ? 65504 : 0x1.fep127f) ? copysignf(rounded, value) : value;
  }

 private:
  JAXOPS_HOST_DEVICE static uint32_t Stir(uint32_t bits, uint32_t factor) {
    return (bits ^ bits >> 16) * factor;
  }

  // The factors are MurmurHash3's. The offset keeps zero from mapping to itself.
  JAXOPS_HOST_DEVICE static uint32_t Mix(uint32_t bits) {
    return Stir(Stir(Stir(bits + kColumnStride, 0x85ebca6b), 0xc2b2ae35), 1);
  }

  uint32_t key_;
};

}  // namespace jaxops::rows
