// XLA may pass a slice of a larger array without a copy, so a buffer is aligned only to its
// element.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace jaxops::cuda {

constexpr int kMaxAccessBytes = 16;

inline bool AreAligned(std::initializer_list<const void*> arrays) {
  uintptr_t addresses = 0;
  for (const void* array : arrays) addresses |= reinterpret_cast<uintptr_t>(array);
  return addresses % kMaxAccessBytes == 0;
}

}  // namespace jaxops::cuda
