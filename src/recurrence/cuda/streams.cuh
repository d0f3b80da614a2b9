// The arrays that a user's cell reads or writes at every step, each in an element type of its own.
//
// `at` is row * hidden + unit, where a row is one step of one sequence.
#pragma once

#include "recurrence/cuda/pass.cuh"

namespace jaxops::recurrence {

// [rows, kCount, hidden]: a unit has kCount values, such as its gates' inputs.
template <typename T, int kCount>
class ByUnit {
 public:
  using Element = T;
  static constexpr int kValues = kCount;

  // By the whole warp.
  __device__ ByUnit(const Sweep& sweep, const void* array, int unit) {
    if constexpr (kCount > 1) {
      // (row * kCount + value) * hidden + unit = at * kCount + value * hidden - unit * (kCount - 1)
      T* const start = At<T>(array, -unit * (kCount - 1));
      start_ = cuda::Pinned(start);
      // Eight neighbours share a sector, so each prefetches another of the values.
      prefetched_ = cuda::Pinned(start + unit % kUnitAlignment % kCount * sweep.hidden);
    }
  }

  __device__ T* Place(const Sweep& sweep, const void* array, int64_t at, int value) const {
    return Global(kCount > 1 ? start_ + at * kCount + value * sweep.hidden : At<T>(array, at));
  }

  __device__ void Prefetch(const void* array, int64_t at) const {
    cuda::Prefetch(Global(kCount > 1 ? prefetched_ + at * kCount : At<T>(array, at)));
  }

 private:
  __device__ static T* Global(T* place) {
    __builtin_assume(__isGlobal(place));
    return place;
  }

  T *start_, *prefetched_;
};

// [rows, hidden / 8], and only read: one value for all units of a row, such as a mask. It is
// repeated for every 8 units, so that its place follows from `at` without a division.
template <typename T>
class BySequence {
 public:
  using Element = T;
  static constexpr int kValues = 1;

  __device__ BySequence(const Sweep&, const void*, int) {}

  __device__ T* Place(const Sweep&, const void* array, int64_t at, int) const {
    return At<T>(array, static_cast<uint64_t>(at) / kUnitAlignment);
  }

  __device__ void Prefetch(const void* array, int64_t at) const {
    cuda::Prefetch(At<T>(array, static_cast<uint64_t>(at) / kUnitAlignment));
  }
};

// Several streams, whose values are numbered one after another. `arrays` has one for each.
template <typename... Layouts>
class Streams {
 public:
  static constexpr int kValues = 0;

  __device__ Streams(const Sweep&, const void* const*, int) {}
  __device__ void Prefetch(const void* const*, int64_t) const {}
  __device__ void Load(const Sweep&, const void* const*, int64_t, void*) const {}
  __device__ static void Convert(const void*, void*) {}
  __device__ void Store(const Sweep&, const void* const*, int64_t, const void*) const {}
};

template <typename First, typename... Rest>
class Streams<First, Rest...> {
  using T = typename First::Element;
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, cuda::Word<sizeof(T)>>;

 public:
  static constexpr int kValues = First::kValues + Streams<Rest...>::kValues;

  // By the whole warp.
  __device__ Streams(const Sweep& sweep, const void* const* arrays, int unit)
      : first_(sweep, arrays[0], unit), rest_(sweep, arrays + 1, unit) {}

  __device__ void Prefetch(const void* const* arrays, int64_t at) const {
    first_.Prefetch(arrays[0], at);
    rest_.Prefetch(arrays + 1, at);
  }

  // Each value fills a register, since halves side by side would have to wait to be packed.
  template <typename Bits>
  __device__ void Load(const Sweep& sweep, const void* const* arrays, int64_t at,
                       Bits* bits) const {
    cuda::Each<First::kValues>([&](int i) {
      bits[i] = *reinterpret_cast<const Word*>(first_.Place(sweep, arrays[0], at, i));
    });
    rest_.Load(sweep, arrays + 1, at, bits + First::kValues);
  }

  // What Load gave, as numbers.
  template <typename Bits, typename Real>
  __device__ static void Convert(const Bits* bits, Real* values) {
    cuda::Each<First::kValues>([&](int i) {
      const Word word = bits[i];
      T element;
      memcpy(&element, &word, sizeof(element));
      values[i] = element;
    });
    Streams<Rest...>::Convert(bits + First::kValues, values + First::kValues);
  }

  template <typename Real>
  __device__ void Store(const Sweep& sweep, const void* const* arrays, int64_t at,
                        const Real* values) const {
    cuda::Each<First::kValues>([&](int i) {
      cuda::Vector<T, 1>::Filled(T(values[i])).Store(first_.Place(sweep, arrays[0], at, i));
    });
    rest_.Store(sweep, arrays + 1, at, values + First::kValues);
  }

 private:
  First first_;
  Streams<Rest...> rest_;
};

}  // namespace jaxops::recurrence
