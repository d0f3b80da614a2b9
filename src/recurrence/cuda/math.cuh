// A warp's product of 16 rows of weights with 8 sequences' messages, for each dtype and precision.
//
// Both are cut into chunks of 64 bytes along the sum. Lane 4 * line + quarter holds that quarter
// of a chunk: of rows `line` and `line + 8`, and of sequence `line`. This is not mma's order of
// the terms, but both operands agree on it, and every load is a plain 16-byte vector.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/numeric.cuh"
#include "cuda/thread.cuh"
#include "recurrence/cuda/activations.cuh"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

__device__ inline int Line() { return threadIdx.x % cuda::kWarpSize / 4; }
__device__ inline int Quarter() { return threadIdx.x % 4; }

// A lane's weights in one chunk, as the A operands of two mma.
struct Fragment {
  uint4 front, back;

  __device__ static Fragment OfRows(uint4 upper, uint4 lower) {
    return {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
  }
  __device__ uint4 Upper() const { return {front.x, front.z, back.x, back.z}; }
  __device__ uint4 Lower() const { return {front.y, front.w, back.y, back.w}; }
};

// Sums for `kRows` fragments, one for each of a unit's rows. In both kinds, Finish gives a lane
// sums[row][2 * half + i]: that of unit `line + 8 * half` and sequence `2 * quarter + i`.
// Several chains of sums hide the latency of mma.
template <typename T, int kRows, int kChains>
class TensorSums {
 public:
  // `chunk` is a constant, which only spreads the terms over the chains.
  __device__ void Add(int chunk, const Fragment (&weights)[kRows], uint4 message) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Mma(chains_[2 * chunk % kChains][row], weights[row].front, message.x, message.y);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Mma(chains_[(2 * chunk + 1) % kChains][row], weights[row].back, message.z, message.w);
    }
  }

  __device__ void Finish(float (&sums)[kRows][4]) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto chain = [&](int which) { return chains_[which % kChains][row][i]; };
        const float pair = kChains > 1 ? chain(0) + chain(1) : chain(0);
        sums[row][i] = kChains > 2 ? pair + (chain(2) + chain(3)) : pair;
      }
    }
  }

 private:
  __device__ static void Mma(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define JAXOPS_MMA(kind)                                                                         \
  asm volatile("mma.sync.aligned." kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, __half>) {
      JAXOPS_MMA("m16n8k16.row.col.f32.f16.f16.f32");
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      JAXOPS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    } else {
      JAXOPS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
    }
#undef JAXOPS_MMA
  }

  float chains_[kChains][kRows][4] = {};
};

// The same with fused multiply-adds. A lane sums its own quarter of the terms for all 8 sequences.
// Slot j holds sequence j ^ (2 * quarter), so that Finish needs no selection.
template <typename T, int kRows>
class ScalarSums {
 public:
  __device__ void Add(int, const Fragment (&weights)[kRows], uint4 message) {
#pragma unroll
    for (int slot = 0; slot < kTileSequences; ++slot) {
      const uint4 terms = cuda::Shuffle(message, 4 * (slot ^ 2 * Quarter()) + Quarter());
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        AddDot(slots_[row][0][slot], weights[row].Upper(), terms);
        AddDot(slots_[row][1][slot], weights[row].Lower(), terms);
      }
    }
  }

  __device__ void Finish(T (&sums)[kRows][4]) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        T(&slots)[kTileSequences] = slots_[row][half];
#pragma unroll
        for (int j = 0; j < 4; ++j) slots[j] += __shfl_xor_sync(cuda::kAllLanes, slots[j + 4], 2);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          sums[row][2 * half + j] = slots[j] + __shfl_xor_sync(cuda::kAllLanes, slots[j + 2], 1);
        }
      }
    }
  }

 private:
  __device__ static void AddDot(T& sum, uint4 a, uint4 b) {
    constexpr int kTerms = sizeof(uint4) / sizeof(T);
    T left[kTerms], right[kTerms];
    memcpy(left, &a, sizeof(a));
    memcpy(right, &b, sizeof(b));
#pragma unroll
    for (int i = 0; i < kTerms; ++i) sum = fma(left[i], right[i], sum);
  }

  T slots_[kRows][2][kTileSequences] = {};
};

template <typename T, typename ActivationsType, bool kUsesTensorCores>
struct Math {
  using Element = T;
  using Real = cuda::Wide<T>;
  using Activations = ActivationsType;
  static constexpr bool kTensor = kUsesTensorCores;
  static constexpr bool kIsTf32 = kTensor && std::is_same_v<T, float>;

  template <int kRows, int kChains>
  using Sums = std::conditional_t<kTensor, TensorSums<T, kRows, kChains>, ScalarSums<T, kRows>>;

  // To an operand of the product. Left to itself, a tensor core would truncate to TF32.
  __device__ static T Round(T value) {
    if constexpr (kIsTf32) {
      uint32_t bits;
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
      return __uint_as_float(bits);
    } else {
      return value;
    }
  }

  __device__ static uint4 Round(uint4 vector) {
    if constexpr (kIsTf32) {
      const auto round = [](uint32_t word) {
        return __float_as_uint(Round(__uint_as_float(word)));
      };
      return {round(vector.x), round(vector.y), round(vector.z), round(vector.w)};
    } else {
      return vector;
    }
  }
};

using Float16Math = Math<__half, FineActivations, true>;
using BFloat16Math = Math<__nv_bfloat16, CoarseActivations, true>;
using Tf32Math = Math<float, FineActivations, true>;
using Float32Math = Math<float, ExactActivations, false>;
using Float64Math = Math<double, ExactActivations, false>;

}  // namespace jaxops::recurrence
