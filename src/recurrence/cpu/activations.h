// The functions that a cell's code takes from the kernel, on vectors. Sigmoid and tanh are good to
// a few ulps.
#pragma once

#include "core/arithmetic.h"
#include "cpu/simd.h"

namespace jaxops::recurrence::JAXOPS_LEVEL {

using namespace jaxops::cpu::JAXOPS_LEVEL;

template <typename Real, int kSize>
struct Activations {
  static constexpr bool kIsDouble = sizeof(Real) == 8;
  using Word = std::conditional_t<kIsDouble, uint64_t, uint32_t>;
  using Words = Vector<Word, kSize>;
  using Reals = Vector<Real, kSize>;

  JAXOPS_INLINE static Reals Constant(Real value) { return value - Reals{}; }
  // Both are NaN if `a` is.
  JAXOPS_INLINE static Reals Max(Reals a, Reals b) { return jaxops::Max(a, b); }
  JAXOPS_INLINE static Reals Min(Reals a, Reals b) { return jaxops::Min(a, b); }

  // With x = n ln 2 + r, it is 2^n (e^r - 1) + (2^n - 1), which does not cancel near 0.
  JAXOPS_INLINE static Reals Expm1(Reals x) {
    constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1,
                  kTerms = kIsDouble ? 13 : 7;
    constexpr Real kLimit = kIsDouble ? 708 : 87;
    // Adding it rounds to an integer, and leaves that in the low bits.
    constexpr Real kRounder = Word{3} << (kFractionBits - 1);
    // ln 2 in two parts, the first so short that its product with n is exact.
    constexpr Real kLn2High = 355.0 / 512, kLn2Low = -2.1219444005469058e-4;
    x = Min(Max(x, Reals{} - kLimit), Reals{} + kLimit);  // NaN passes
    const Reals shifted = x * Real(1.4426950408889634) + kRounder, n = shifted - kRounder;
    const Reals r = x - n * kLn2High - n * kLn2Low;
    Real coefficient = Real(1) / (kIsDouble ? 6227020800.0 : 5040.0);
    Reals series = Reals{} + coefficient;
#pragma GCC unroll 13
    for (int k = kTerms; k > 2; --k) series = series * r + (coefficient *= k);
    const Reals power =
        BitsAs<Reals>((BitsAs<Words>(shifted) << kFractionBits) + BitsAs<Word>(Real(1)));
    return power * (r + r * r * series) + (power - 1);
  }

  JAXOPS_INLINE static Reals Sigmoid(Reals x) { return 1 / (2 + Expm1(-x)); }

  JAXOPS_INLINE static Reals Tanh(Reals x) {
    const Words sign = BitsAs<Words>(x) & BitsAs<Word>(Real(-0.0));
    const Reals grown = Expm1(2 * BitsAs<Reals>(BitsAs<Words>(x) ^ sign));
    return BitsAs<Reals>(BitsAs<Words>(grown / (grown + 2)) | sign);
  }
};

}  // namespace jaxops::recurrence::JAXOPS_LEVEL
