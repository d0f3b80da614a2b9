// A thread's few steps of one array, in the order of the sweep.
#pragma once

#include "cuda/vector.cuh"
#include "scan/cuda/affine.cuh"

namespace jaxops::scan {

// Step 0 is at `at`. Those from `first` to before `end` exist.
struct Steps {
  int64_t at, stride;
  int first, end;
};

// Left to itself, the compiler multiplies for each step, behind a branch.
template <typename T>
__device__ T* Advanced(T* pointer, int64_t stride) {
  pointer += stride;
  asm volatile("" : "+l"(pointer));
  return pointer;
}

template <typename T, Access kAccess>
class Patch {
  static constexpr bool kIsAlongTime = IsAlongTime(kAccess);
  static constexpr bool kIsRagged = kAccess == Access::kAlongRaggedTime;

 public:
  static constexpr int kChannels = PatchChannels(kAccess, sizeof(T));
  static constexpr int kSteps = PatchSteps(kAccess, sizeof(T));
  using Number = cuda::Wide<T>;
  using Values = Column<Number, kChannels>;

  // A patch along time that is not ragged is whole or empty.
  __device__ static bool Has(Steps steps, int k) {
    if (kIsRagged) return k >= steps.first && k < steps.end;
    return steps.end > (kIsAlongTime ? 0 : k);
  }

  // Steps that are not loaded have this value.
  __device__ explicit Patch(T fill = {}) {
    for (Row& row : rows_) row = Row::Filled(fill);
  }

  // With `is_shared`, the channels have one element between them.
  __device__ void Load(const void* array, Steps steps, bool is_shared = false) {
    if (kChannels > 1 && is_shared) {
      ForRows(array, steps, [&](int k, const T* from) { rows_[k] = Row::Filled(*from); });
    } else {
      ForRows(array, steps, [&](int k, const T* from) {
        if (IsOneVector(steps, from)) {
          rows_[k] = Row::Load(from);
        } else {
          rows_[0] = Row::Of([&](int i) { return HasElement(steps, i) ? from[i] : rows_[0][i]; });
        }
      });
    }
  }

  __device__ static void Prefetch(const void* array, Steps steps) {
    ForRows(array, steps, [](int, const T* from) { cuda::Prefetch(from); });
  }

  // Apart from Load, so that all arrays' loads are in flight first.
  __device__ void Arrange(bool reverse) {
    if (kIsAlongTime && reverse) rows_[0] = Reversed(rows_[0]);
  }

  __device__ Values operator[](int k) const {
    return Values::From([&](int i) -> Number { return kIsAlongTime ? rows_[0][k] : rows_[k][i]; });
  }

  __device__ static Values LoadStep(const void* array, int64_t at) {
    const auto row = cuda::Vector<T, kChannels>::Load(static_cast<const T*>(array) + at);
    return Values::From([&](int i) -> Number { return row[i]; });
  }

  // Of step `k`, which lies at `to`. The steps must come in order: a vector along time is written
  // with its last.
  __device__ void Store(T* to, Steps steps, int k, const Values& values, bool is_wanted = true) {
    if constexpr (kIsAlongTime) {
      rows_[0] =
          Row::Of([&](int i) { return i == k ? static_cast<T>(values.of[0]) : rows_[0][i]; });
      if (k + 1 < kSteps) return;
      Arrange(steps.stride < 0);
      T* const start = steps.stride < 0 ? to : to - k;
      if (!is_wanted || steps.end == 0) return;
      if (IsOneVector(steps, start)) return rows_[0].Store(start);
      Each<kSteps>([&](int i) {
        if (HasElement(steps, i)) start[i] = rows_[0][i];
      });
    } else {
      const Row row = Row::Of([&](int i) { return static_cast<T>(values.of[i]); });
      if (is_wanted && k < steps.end) row.Store(to);
    }
  }

  // So that halves are widened again where they are used next, rather than kept wide.
  __device__ void ForgetWidened() {
    if constexpr (sizeof(T) == 2 && kChannels > 1) {
      for (Row& row : rows_) asm volatile("" : "+r"(row.words[0].x), "+r"(row.words[0].y));
    }
  }

 private:
  using Row = cuda::Vector<T, kIsAlongTime ? kSteps : kChannels>;

  // An `a` that rows share need not be aligned as they are.
  __device__ static bool IsOneVector(Steps steps, const T* start) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(start) % alignof(Row) == 0;
    return !kIsRagged || (steps.first == 0 && steps.end == kSteps && is_aligned);
  }

  // `i` counts in the order of memory.
  __device__ static bool HasElement(Steps steps, int i) {
    return Has(steps, steps.stride < 0 ? kSteps - 1 - i : i);
  }

  template <typename Visit>
  __device__ static void ForRows(const void* array, Steps steps, Visit visit) {
    const T* from = static_cast<const T*>(array) + steps.at;
    if (kIsAlongTime && steps.stride < 0) from -= kSteps - 1;
    Each<kIsAlongTime ? 1 : kSteps>([&](int k) {
      if (k < steps.end) visit(k, from);
      from = Advanced(from, steps.stride);
    });
  }

  __device__ static Row Reversed(const Row& row) {
    return Row::Of([&](int k) { return row[kSteps - 1 - k]; });
  }

  Row rows_[kIsAlongTime ? 1 : kSteps];
};

}  // namespace jaxops::scan
