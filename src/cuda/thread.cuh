// A thread's place, and its access to its warp and to memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

namespace jaxops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// An unrolled loop.
template <int kCount, typename Step>
__device__ __forceinline__ void Each(Step step) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) step(k);
}

__device__ inline int64_t GlobalThread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// `value` as lane `from` of the warp holds it. The whole warp must call it.
template <typename T>
__device__ T Shuffle(T value, int from) {
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, from);
  memcpy(&value, words, sizeof(T));
  return value;
}

__device__ inline void Prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

__device__ inline char* DynamicSharedMemory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

}  // namespace jaxops::cuda
