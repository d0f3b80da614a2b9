// The columns that one task works on, and what all kinds of map share.
#pragma once

#include <algorithm>

#include "cpu/simd.h"
#include "rows/cpu/grouping.h"

namespace jaxops::rows::JAXOPS_LEVEL {

using namespace jaxops::cpu::JAXOPS_LEVEL;

// Consecutive columns of one outer slice, which share a weight or have one each.
struct Slice {
  int64_t columns;
  int64_t source_offset, target_offset;  // from the start of a row in the first outer slice
  int64_t weight_offset;
};

class Slices {
 public:
  explicit Slices(const MapArgs& args)
      : args_(args),
        spans_(args.weights && !args.HasFeatureWeights() ? args.shape.heads : 1),
        span_(args.shape.row_size() / spans_),
        chunks_(CeilDiv(span_, kMaxColumns)) {}

  int64_t columns() const { return Min(span_, kMaxColumns); }

  // Calls `visit(slice, begin, end)` for pieces of [0, steps) of each slice. A task gets part of a
  // slice or, if those are small, several.
  template <typename Visit>
  void ForEach(int64_t steps, const cpu::Threads& threads, Visit visit) const {
    const int64_t count = args_.shape.outer * spans_ * chunks_;
    const int64_t size = cpu::kTaskBytes / (columns() * ByteWidth(args_.dtype) + 32);
    // A task starts with searches and a cold cache, so each thread gets only a few.
    const int64_t pieces = Clamp(steps / size, 1, 8 * threads.count),
                  piece = CeilDiv(steps, pieces);
    const int64_t group = Max<int64_t>(size / Max<int64_t>(steps, 1), 1);
    threads.ForEach(CeilDiv(count, group) * pieces, [&](int64_t task) {
      const int64_t first = task / pieces * group, begin = Min(task % pieces * piece, steps);
      for (int64_t i = first; i < Min(first + group, count); ++i) {
        visit((*this)[i], begin, Min(begin + piece, steps));
      }
    });
  }

  Slice operator[](int64_t index) const {
    const Shape& shape = args_.shape;
    const int64_t start = index % chunks_ * kMaxColumns, span = index / chunks_ % spans_;
    const int64_t outer = index / chunks_ / spans_, column = span * span_ + start;
    return {Min(span_ - start, kMaxColumns),
            outer * args_.source.example_rows * shape.row_size() + column,
            outer * args_.target.example_rows * shape.row_size() + column,
            (args_.HasFeatureWeights() ? column : span) +
                (args_.weights_vary_by_outer ? outer * shape.entries * shape.heads : 0)};
  }

 private:
  static constexpr int64_t kMaxColumns = 2048;  // so that a row of sums stays in the first cache

  const MapArgs& args_;
  int64_t spans_, span_, chunks_;
};

// The value of target `row` when it has no entries.
template <typename T>
T FillOf(const MapArgs& args, int64_t row) {
  if (args.last_offset_sign && *args.last_offset_sign < 0) return Invalid<T>();
  return args.fill ? static_cast<const T*>(args.fill)[args.target.example_of_row.Divide(row)] : T{};
}

// An entry's weight over its source's divisor.
template <typename T>
JAXOPS_INLINE Wide<T> ScaleOf(const MapArgs& args, const Slice& slice, int64_t entry,
                              int64_t source) {
  const auto* weights = static_cast<const Wide<T>*>(args.weights);
  const auto* divisors = static_cast<const Wide<T>*>(args.source.divisors);
  const Wide<T> weight = weights ? weights[entry * args.shape.heads + slice.weight_offset] : 1;
  return divisors ? weight / divisors[source] : weight;
}

template <typename T>
JAXOPS_INLINE void PrefetchRow(const T* row, int64_t columns) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < columns; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

template <typename T>
JAXOPS_INLINE void FillRow(T* row, int64_t columns, T value) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  std::fill_n(reinterpret_cast<Bits*>(row), columns, static_cast<Bits>(value));
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
