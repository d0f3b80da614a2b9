// In memory a unit's gates, or a complex number's parts, lie side by side. In registers each is a
// vector of its own: a plane.
#pragma once

#include "cpu/simd.h"

namespace jaxops::cpu::JAXOPS_LEVEL {

// Lane i of the result is element kSource(i) of the vectors `from`, laid end to end.
template <int kSize, auto kSource, typename Values, int kCount>
JAXOPS_INLINE Values Pick(const Values (&from)[kCount]) {
  return [&]<int... kI>(std::integer_sequence<int, kI...>) __attribute__((always_inline)) {
    const Values low = __builtin_shufflevector(from[0], from[1], kSource(kI) % (2 * kSize)...);
    if constexpr (kCount == 2) return low;
    return __builtin_shufflevector(low, from[kCount - 1],
                                   (kSource(kI) < 2 * kSize ? kI : kSource(kI) - kSize)...);
  }(std::make_integer_sequence<int, kSize>{});
}

template <int kCount, int kPlane>
constexpr int Planar(int lane) {
  return lane * kCount + kPlane;
}

template <int kSize, int kCount, int kVector>
constexpr int Interleaved(int lane) {
  const int element = kVector * kSize + lane;
  return element % kCount * kSize + element / kCount;
}

// Turns `kCount` vectors as they lie in memory into planes, or with `kBack` does the reverse.
template <int kSize, bool kBack, typename Values, int kCount>
JAXOPS_INLINE void Transpose(Values (&vectors)[kCount]) {
  if constexpr (kCount == 4) {
    // Two rounds of pairs take fewer shuffles.
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
      Values a[] = {vectors[0], vectors[kBack ? 2 : 1]}, b[] = {vectors[kBack ? 1 : 2], vectors[3]};
      Transpose<kSize, kBack>(a), Transpose<kSize, kBack>(b);
      vectors[0] = a[0], vectors[kBack ? 1 : 2] = a[1];
      vectors[kBack ? 2 : 1] = b[0], vectors[3] = b[1];
    }
  } else if constexpr (kCount > 1) {
    [&]<int... kV>(std::integer_sequence<int, kV...>) __attribute__((always_inline)) {
      const Values given[] = {vectors[kV]...};
      ((vectors[kV] =
            Pick<kSize, kBack ? Interleaved<kSize, kCount, kV> : Planar<kCount, kV>>(given)),
       ...);
    }(std::make_integer_sequence<int, kCount>{});
  }
}

template <int kSize, int kCount, typename Real>
JAXOPS_INLINE void LoadPlanes(const Real* from, Vector<Real, kSize> (&planes)[kCount]) {
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) planes[i] = Load<kSize>(from + i * kSize);
  Transpose<kSize, false>(planes);
}

template <int kSize, int kCount, typename Real>
JAXOPS_INLINE void StorePlanes(Real* to, Vector<Real, kSize> (&planes)[kCount]) {
  Transpose<kSize, true>(planes);
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) Store<kSize>(to + i * kSize, planes[i]);
}

}  // namespace jaxops::cpu::JAXOPS_LEVEL
