// Values that a latency-bound loop needs at hand.
//
// To save registers, the assembler recomputes whatever follows from thread numbers and kernel
// parameters at each use, at tens of cycles a time. It cannot do that with a shuffle's result.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/thread.cuh"
#include "cuda/vector.cuh"

namespace jaxops::cuda {

// `value` with `function` applied to each of its 32-bit words. NVRTC does not always unroll a loop
// over the array's range, and then moves it to local memory.
template <typename T, typename Function>
__device__ T MapWords(T value, Function function) {
  constexpr int kWords = (sizeof(T) + 3) / 4;
  uint32_t words[kWords] = {};
  memcpy(words, &value, sizeof(T));
  Each<kWords>([&](int i) { words[i] = function(words[i]); });
  memcpy(&value, words, sizeof(T));
  return value;
}

// The whole warp must call it.
template <typename T>
__device__ T Pinned(T value) {
  return MapWords(value, [](uint32_t word) { return Shuffle(word, threadIdx.x % kWarpSize); });
}

// For a value that all lanes share. The compiler then also knows that they branch the same way.
template <typename T>
__device__ T Uniform(T value) {
  return Shuffle(value, 0);
}

__device__ inline int Warp() { return Uniform<int>(threadIdx.x / kWarpSize); }

// `value` or zeros, computed where the call stands. For loaded values that is where the thread
// waits for them. Otherwise it would wait at their first use, and then for all later loads as well.
template <typename T>
__device__ T SettledIf(bool condition, T value) {
  return MapWords(value, [&](uint32_t word) {
    asm volatile("and.b32 %0, %0, %1;" : "+r"(word) : "r"(-int{condition}) : "memory");
    return word;
  });
}

// Reads all of a loaded vector, by a store that never runs, as no grid has a second row. A word
// that nothing reads lends its register to other values, which then wait for the load to end.
template <typename T>
__device__ void KeepInRegisters(T vector) {
  uint32_t any = 0;
  MapWords(vector, [&](uint32_t word) { return any |= word; });
  asm volatile(
      "{ .reg .pred never; .reg .b32 rows;\n"
      "mov.u32 rows, %%nctaid.y;\n"
      "setp.gt.u32 never, rows, 1;\n"
      "@never st.shared.b32 [%0], %0; }" ::"r"(any));
}

// A pinned place in dynamic shared memory. Offsets are in bytes.
class SharedPlace {
 public:
  SharedPlace() = default;
  __device__ explicit SharedPlace(int offset)
      : address_(Pinned<uint32_t>(__cvta_generic_to_shared(DynamicSharedMemory()) + offset)) {}

  __device__ uint32_t Address(int offset = 0) const { return address_ + offset; }

  // `Values` is a Word or a Vector.
  template <typename Values>
  __device__ Values Load(int offset = 0) const {
    Word<alignof(Values)> words[sizeof(Values) / alignof(Values)];
#pragma unroll
    for (int i = 0; i * alignof(Values) < sizeof(Values); ++i) {
      LoadWord(Address(offset + i * alignof(Values)), words[i]);
    }
    Values values;
    memcpy(&values, words, sizeof(values));
    return values;
  }

  template <typename Values>
  __device__ void Store(int offset, const Values& values) const {
    Word<alignof(Values)> words[sizeof(Values) / alignof(Values)];
    memcpy(words, &values, sizeof(values));
#pragma unroll
    for (int i = 0; i * alignof(Values) < sizeof(Values); ++i) {
      StoreWord(Address(offset + i * alignof(Values)), words[i]);
    }
  }

 private:
  // In PTX, since nvcc 13.0 can hang on a pointer made with __cvta_shared_to_generic.
  __device__ static void LoadWord(uint32_t address, uint32_t& word) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  }
  __device__ static void LoadWord(uint32_t address, uint2& word) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(word.x), "=r"(word.y) : "r"(address));
  }
  __device__ static void LoadWord(uint32_t address, uint4& word) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "r"(address));
  }
  __device__ static void StoreWord(uint32_t address, uint16_t word) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(word));
  }
  __device__ static void StoreWord(uint32_t address, uint32_t word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word));
  }
  __device__ static void StoreWord(uint32_t address, uint2 word) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(word.x), "r"(word.y));
  }
  __device__ static void StoreWord(uint32_t address, uint4 word) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(word.x),
                 "r"(word.y), "r"(word.z), "r"(word.w));
  }

  uint32_t address_;
};

}  // namespace jaxops::cuda
