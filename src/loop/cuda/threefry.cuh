// JAX's default random generator: Threefry-2x32 with 20 rounds (Salmon and others, 2011).
#pragma once

#include <cstdint>

namespace jaxops::loop {

// A key, or a pair of results, with its first word in the low half.
inline uint64_t JoinWords(uint32_t first, uint32_t second) {
  return uint64_t{second} << 32 | first;
}

// A key in memory, where it is aligned only to its words.
struct StoredKey {
  StoredKey() = default;
  explicit StoredKey(uint64_t key) : first(key), second(key >> 32) {}
  explicit operator uint64_t() const { return JoinWords(first, second); }

  uint32_t first, second;
};

inline uint64_t Threefry(uint32_t key0, uint32_t key1, uint32_t x0, uint32_t x1) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDA};
  x0 += key0;
  x1 += key1;
#pragma unroll
  for (int group = 0; group < 5; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bits = kRotations[group % 2][i];
      x0 += x1;
      x1 = (x1 << bits | x1 >> (32 - bits)) ^ x0;
    }
    x0 += keys[(group + 1) % 3];
    x1 += keys[(group + 2) % 3] + group + 1;
  }
  return JoinWords(x0, x1);
}

}  // namespace jaxops::loop
