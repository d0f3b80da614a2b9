// NVRTC has no standard library, and the packages that bring it need not bring CUDA's headers. This
// stands in for the little that our kernels use of both.
#pragma once

using int32_t = int;
using int64_t = long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

namespace std {

template <bool kCondition, typename Yes, typename No>
struct conditional {
  using type = Yes;
};
template <typename Yes, typename No>
struct conditional<false, Yes, No> {
  using type = No;
};
template <bool kCondition, typename Yes, typename No>
using conditional_t = typename conditional<kCondition, Yes, No>::type;

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

template <typename T>
constexpr bool is_integral_v = is_same_v<T, int32_t> || is_same_v<T, int64_t>;

}  // namespace std

namespace cuda::std {
template <typename T>
struct numeric_limits;
}

struct __half {
  __half() = default;
  __half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  uint16_t bits;
};

struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  __nv_bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const { return __uint_as_float(uint32_t{bits} << 16); }

  uint16_t bits;
};
