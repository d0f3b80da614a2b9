#pragma once

#include "cpu/simd.h"

namespace jaxops::rows::JAXOPS_LEVEL {

using namespace jaxops::cpu::JAXOPS_LEVEL;

// Halving blocks a long sum.
template <typename T, typename Other>
Wide<T> Dot(const T* x, const Other* y, int64_t width) {
  if (const int64_t half = width / 2; half > 256) {
    return Dot(x, y, half) + Dot(x + half, y + half, width - half);
  }
  Vector<Wide<T>> sums = {};
  Wide<T> rest = 0;
  int64_t i = 0;
  for (; i + kLanes<T> <= width; i += kLanes<T>)
    sums += Load<kLanes<T>>(x + i) * Load<kLanes<T>>(y + i);
  for (; i < width; ++i) rest += Widen(x[i]) * Widen(y[i]);
  return SumLanes(sums) + rest;
}

// to += scale * x
template <typename T>
JAXOPS_INLINE void AddScaled(Wide<T>* to, Wide<T> scale, const T* x, int64_t width) {
  ForVectors<T>(width, [&](int64_t i, auto n) {
    Store<n>(to + i, Load<n>(to + i) + scale * Load<n>(x + i));
  });
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
