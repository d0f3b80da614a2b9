// The threads that share one example of a loop.
//
// Exported programs include the headers of this folder, so what they declare may only grow.
#pragma once

#include <cstdint>

namespace jaxops::loop {

extern __shared__ __attribute__((aligned(16))) char shared_memory[];

inline void Prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A team of over 32 threads is a whole block. Teams that share a warp take the same branches.
template <int kSize>
struct Team {
  static void Sync() {
    if constexpr (kSize > 32) {
      __syncthreads();
    } else if constexpr (kSize > 1) {
      __syncwarp();
    }
  }

  // The value that the team's thread `source` has. Only for a team within one warp.
  template <typename T>
  static T From(T value, int source) {
    return ByWords(value, [source](int word) { return __shfl_sync(~0u, word, source, kSize); });
  }

  // The value of the thread whose number differs in `bits`, which are under 32.
  template <typename T>
  static T Across(T value, int bits) {
    return ByWords(value, [bits](int word) { return __shfl_xor_sync(~0u, word, bits); });
  }

 private:
  template <typename T, typename Exchange>
  static T ByWords(T value, Exchange exchange) {
    if constexpr (sizeof(T) < sizeof(int)) {
      return T(exchange(int(value)));
    } else {
      int words[sizeof(T) / sizeof(int)];
      memcpy(words, &value, sizeof(T));
      for (int& word : words) word = exchange(word);
      memcpy(&value, words, sizeof(T));
      return value;
    }
  }
};

}  // namespace jaxops::loop
