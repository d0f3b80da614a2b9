// The `f` of jaxops/_src/codegen/table.py in a loop kernel: XLA's meaning wherever C++ has another.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "loop/cuda/complex.cuh"
#include "loop/cuda/special.cuh"
#include "loop/cuda/team.cuh"
#include "loop/cuda/threefry.cuh"

namespace jaxops::loop {

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;

struct FloatFunctions {
  // The compiler may not fuse these with a sum. It could do so at one use of a value and not at
  // another, and a maximum would then equal none of its terms.
  static float Multiply(float a, float b) { return __fmul_rn(a, b); }
  static double Multiply(double a, double b) { return __dmul_rn(a, b); }

#ifdef __CUDA_ARCH__
  static float Max(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  static float Min(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  // A quarter of the divisor is never so large that its reciprocal would be flushed to zero.
  static float Sigmoid(float x) {
    x = fmaf(expf(-x), 0.25f, 0.25f);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return Multiply(x, 0.25f);
  }
  // As the high half of a pair. Converting a lone value takes the unit of the special functions.
  static float RoundToBFloat16(float x) {
    int pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.f));
    return __int_as_float(pair);
  }
#else
  static float RoundToBFloat16(float x) { return __nv_bfloat16(x); }
#endif
  static float RoundToFloat16(float x) { return __half(x); }
  // Of a value that is rounded already.
  static __nv_bfloat16 AsBFloat16(float x) {
    return BitsAs<__nv_bfloat16>(uint16_t(BitsAs<uint32_t>(x) >> 16));
  }

  template <typename T>
  static T Max(T a, T b) {
    return a < b || b != b ? b : a;
  }
  template <typename T>
  static T Min(T a, T b) {
    return b < a || b != b ? b : a;
  }

  template <typename T>
  static T Exp(T x) {
    return exp(x);
  }
  template <typename T>
  static T Log1p(T x) {
    return log1p(x);
  }
  template <typename T>
  static T Tanh(T x) {
    return tanh(x);
  }
  template <typename T>
  static T Sigmoid(T x) {
    return T(1) / (T(1) + exp(-x));
  }

  template <typename To, typename From>
  static To BitsAs(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
  }
};

struct IntegerFunctions {
  template <typename T>
  static constexpr int kBits = 8 * sizeof(T);
  template <typename T>
  static constexpr bool kIsSigned = T(-1) < T(0);

  // Its bits, in a type whose arithmetic wraps around.
  template <typename T>
  static auto Unsigned(T x) {
    using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    return Word(x) & ~Word(0) >> (kBits<Word> - kBits<T>);
  }

  template <typename T>
  static T Divide(T a, T b) {
    if (kIsSigned<T> && b == T(-1)) return T(0 - Unsigned(a));
    return b == 0 ? T(-1) : T(a / b);
  }
  template <typename T>
  static T Remainder(T a, T b) {
    if (kIsSigned<T> && b == T(-1)) return 0;
    return b == 0 ? a : T(a % b);
  }
  template <typename T>
  static T MultiplyHigh(T a, T b) {
    if constexpr (sizeof(T) < 8) {
      return T(uint64_t(a) * uint64_t(b) >> kBits<T>);
    } else {
      return kIsSigned<T> ? T(__mul64hi(a, b)) : T(__umul64hi(a, b));
    }
  }

  template <typename T>
  static T ShiftLeft(T x, T bits) {
    return Unsigned(bits) < kBits<T> ? T(Unsigned(x) << bits) : T(0);
  }
  template <typename T>
  static T ShiftRight(T x, T bits) {
    return Unsigned(bits) < kBits<T> ? T(Unsigned(x) >> bits) : T(0);
  }
  template <typename T>
  static T ShiftRightWithSign(T x, T bits) {
    return Unsigned(x) >> (kBits<T> - 1) ? T(~ShiftRight(T(~x), bits)) : ShiftRight(x, bits);
  }
  template <typename T>
  static T CountOnes(T x) {
    return T(__popcll(Unsigned(x)));
  }
  template <typename T>
  static T CountLeadingZeros(T x) {
    return T(__clzll(Unsigned(x)) - (64 - kBits<T>));
  }

  // A float as an integer: the nearest toward zero that the type has, and 0 for NaN.
  template <typename T, typename Real>
  static T Truncate(Real x) {
    constexpr T kMost = T(~uint64_t(0) >> (64 - kBits<T> + kIsSigned<T>));
    constexpr T kLeast = kIsSigned<T> ? T(-kMost - 1) : T(0);
    return x != x ? T(0) : x >= Real(kMost) ? kMost : x <= Real(kLeast) ? kLeast : T(x);
  }

  // Of a user's index, which may have any integer type.
  template <typename T>
  static bool IsUpTo(T index, int most) {
    return index >= 0 && uint64_t(index) <= uint64_t(most);
  }
  template <typename T>
  static int ClampIndex(T index, int most) {
    return index < 0 ? 0 : IsUpTo(index, most) ? int(index) : most;
  }
};

struct Functions : FloatFunctions, IntegerFunctions {};

}  // namespace jaxops::loop
