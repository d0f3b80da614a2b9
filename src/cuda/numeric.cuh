// Element types on the device: accumulation and special values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/std/limits>
#include <type_traits>

namespace jaxops::cuda {

// Half precision is summed and multiplied in float32.
template <typename T>
using Wide = std::conditional_t<sizeof(T) == 2, float, T>;

template <typename T>
constexpr bool kIsFloat = !std::is_integral_v<T>;

template <typename T>
__device__ Wide<T> Lowest() {
  using Limits = ::cuda::std::numeric_limits<Wide<T>>;
  if constexpr (kIsFloat<T>) {
    return -Limits::infinity();
  } else {
    return Limits::min();
  }
}

// What invalid input yields, as in jnp.take.
template <typename T>
__device__ T Invalid() {
  if constexpr (kIsFloat<T>) {
    return static_cast<T>(::cuda::std::numeric_limits<Wide<T>>::quiet_NaN());
  } else {
    return Lowest<T>();
  }
}

// The larger of the two, or NaN if either is.
template <typename T>
__device__ T MaxOrNaN(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return b > a || b != b ? b : a;
}

// Within an ulp. Subnormal values and results count as zero.
__device__ inline float NormalReciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / value;
#endif
}

// value / count, for a count of 1 or more. For float it is a reciprocal and one step of refinement,
// without the checks of a general division: exact where the quotient is, else within an ulp.
template <typename T>
__device__ T DivideByCount(T value, T count) {
  if constexpr (std::is_same_v<T, float>) {
    const float reciprocal = __fdividef(1, count), estimate = value * reciprocal;
    const float refined = fmaf(fmaf(-estimate, count, value), reciprocal, estimate);
    return refined == refined ? refined : estimate;  // an infinite value has no remainder
  }
  return value / count;
}

}  // namespace jaxops::cuda
