// One lane's result so far for one target row: a sum, or a maximum or minimum.
#pragma once

#include "rows/cuda/readers.cuh"

namespace jaxops::rows {

template <typename T, int kLength>
struct PartialSum {
  using Element = T;
  static constexpr int kSize = kLength;
  static constexpr bool kHasWinners = false;

  Wide<T> values[kSize];
  uint32_t flags;

  __device__ static PartialSum Empty() { return {}; }

  template <typename Value>
  __device__ void Add(const MapArgs&, uint32_t entry_flags, int32_t /*entry*/, Value value) {
    if (entry_flags & kPresent) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] += value(i);
    }
    flags |= entry_flags;
  }

  __device__ void Append(const PartialSum& later) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += later.values[i];
    flags |= later.flags;
  }

  __device__ Vector<T, kSize> Result(const MapArgs& args, int64_t row, const T* base) {
    if constexpr (kIsFloat<T>) {
      if (args.target.divisors) {
        const Wide<T> divisor = __ldg(static_cast<const Wide<T>*>(args.target.divisors) + row);
#pragma unroll
        for (int i = 0; i < kSize; ++i) values[i] = DivideByCount(values[i], divisor);
      }
    }
    if (args.operation == Operation::kAddTo) {
      const auto old = Vector<T, kSize>::LoadForUpdate(base);
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] += static_cast<Wide<T>>(old[i]);
    }
    return Vector<T, kSize>::Of([&](int i) { return static_cast<T>(values[i]); });
  }
};

template <int kSize>
struct Winners {
  int32_t winners[kSize];
};

template <>
struct Winners<0> {};

// A minimum is the maximum of mirrored values. NaN beats everything, and of equals the first stays.
template <typename T, int kLength, bool kTracksWinners>
struct PartialExtremum : Winners<kTracksWinners ? kLength : 0> {
  using Element = T;
  static constexpr int kSize = kLength;
  static constexpr bool kHasWinners = kTracksWinners;

  Wide<T> values[kSize];
  uint32_t flags;

  __device__ static PartialExtremum Empty() {
    PartialExtremum empty = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      empty.values[i] = Lowest<T>();
      if constexpr (kHasWinners) empty.winners[i] = -1;
    }
    return empty;
  }

  template <typename Value>
  __device__ void Add(const MapArgs& args, uint32_t entry_flags, int32_t entry, Value value) {
    if (entry_flags & kPresent) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) Challenge(i, Mirror(args, value(i)), entry);
    }
    flags |= entry_flags;
  }

  __device__ void Append(const PartialExtremum& later) {
    if (later.flags & kPresent) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        int32_t entry = 0;
        if constexpr (kHasWinners) entry = later.winners[i];
        Challenge(i, later.values[i], entry);
      }
    }
    flags |= later.flags;
  }

  __device__ Vector<T, kSize> Result(const MapArgs& args, int64_t /*row*/, const T* /*base*/) {
    return Vector<T, kSize>::Of([&](int i) { return static_cast<T>(Mirror(args, values[i])); });
  }

 private:
  __device__ static Wide<T> Mirror(const MapArgs& args, Wide<T> value) {
    const bool is_min = args.operation == Operation::kMin;
    if constexpr (kIsFloat<T>) {
      return value * (is_min ? -1 : 1);
    } else {
      return is_min ? ~value : value;
    }
  }

  __device__ void Challenge(int i, Wide<T> value, int32_t entry) {
    if constexpr (kHasWinners) {
      const bool beats = !(value <= values[i]) && values[i] == values[i];
      if (beats || !(flags & kPresent)) this->winners[i] = entry;
    }
    values[i] = MaxOrNaN(values[i], value);
  }
};

// Writes a target row's finished result, for this lane's columns.
template <typename Partial>
__device__ void Finish(const MapArgs& args, const Lane& lane, int64_t row, Partial partial) {
  using T = typename Partial::Element;
  using Row = Vector<T, Partial::kSize>;
  const int64_t offset = args.target.Locate(row) + lane.target_offset;
  T* out = static_cast<T*>(args.out) + offset;
  Row result;
  if (partial.flags & kPresent) {
    result = partial.Result(args, row, out);
  } else if (args.operation == Operation::kAddTo) {
    return;
  } else {
    result = Row::Filled(FillOf<T>(args, row));
  }
  if (partial.flags & kInvalid) result = Row::Filled(Invalid<T>());
  result.Store(out);
  if constexpr (Partial::kHasWinners) {
    if (!args.out_winners) return;
    Vector<int32_t, Partial::kSize>::Of([&](int i) {
      return partial.winners[i];
    }).Store(args.out_winners + offset);
  }
}

}  // namespace jaxops::rows
