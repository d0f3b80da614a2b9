// Several elements moved by one instruction.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/numeric.cuh"

namespace jaxops::cuda {

template <int kBytes>
using Word = std::conditional_t<
    kBytes == 2, uint16_t,
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>;

// Holds machine words, not elements: the compiler gives each half in an array a whole register.
// Without `kIsAligned` it may lie wherever an element can.
template <typename T, int kSize, bool kIsAligned = true>
struct Vector {
  static constexpr int kBytes = sizeof(T) * kSize;
  using Storage = Word<kIsAligned ? kBytes & -kBytes : sizeof(T)>;  // the largest that divides it
  static constexpr int kWords = kBytes / sizeof(Storage);
  Storage words[kWords];

  __device__ T operator[](int i) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(words) + i * sizeof(T), sizeof(T));
    return value;
  }

  template <typename Element>
  __device__ static Vector Of(Element element) {
    T values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = element(i);
    Vector vector;
    memcpy(vector.words, values, sizeof(values));
    return vector;
  }

  __device__ static Vector Filled(T value) {
    return Of([&](int) { return value; });
  }

  // For memory that this kernel does not write.
  __device__ static Vector Load(const void* address) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      vector.words[i] = __ldg(static_cast<const Storage*>(address) + i);
    }
    return vector;
  }

  __device__ static Vector LoadForUpdate(const void* address) {
    return *static_cast<const Vector*>(address);
  }

  // Results are written once, so they should not push looked-up rows out of the cache.
  __device__ void Store(void* address) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      __stcs(static_cast<Storage*>(address) + i, words[i]);
    }
  }
};

// Of memory that this kernel does not write. It has no branch, so many can be in flight at once.
__device__ inline uint4 LoadOrZero(bool is_wanted, const void* address) {
  uint4 words = {};
  asm("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "r"(int{is_wanted}), "l"(address));
  return words;
}

}  // namespace jaxops::cuda
