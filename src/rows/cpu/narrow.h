// Plain sums of rows of up to four elements, for which a sort or staging would cost more than the
// sum. They add up in float64, which needs no blocking.
#pragma once

#include "rows/cpu/reduce.h"
#include "rows/cpu/totals.h"

namespace jaxops::rows::JAXOPS_LEVEL {

inline bool IsNarrowSum(const MapArgs& args) {
  const bool is_sum = args.operation == Operation::kSum || args.operation == Operation::kAddTo;
  const bool is_plain = args.source.addressing == Addressing::kPosition && !args.weights &&
                        !args.source.divisors && !args.source.winners && !args.target.winners &&
                        !args.order.entries;
  // Ids need a total for each row, so they must not be much fewer than the rows. A total does not
  // say whether it has entries, which a fill would need.
  const bool is_dense = args.target.addressing == Addressing::kOffsets ||
                        (args.target.rows <= args.shape.entries && !args.fill);
  return is_sum && is_plain && is_dense && args.shape.row_size() <= 4 &&
         args.dtype != DType::kFloat64 && args.source.example_gap == 0;
}

template <int kWidth, typename T>
JAXOPS_INLINE void AddRow(Exact<T>* totals, const T* row) {
  constexpr int kSize = kWidth == 3 ? 2 : kWidth;
  const auto values = __builtin_convertvector(Load<kSize>(row), Vector<Exact<T>, kSize>);
  Store<kSize>(totals, Load<kSize>(totals) + values);
  if constexpr (kSize < kWidth) totals[kSize] += Widen(row[kSize]);
}

// Of up to eight scalars, with no branch on their number. All eight must be readable.
template <typename T>
JAXOPS_INLINE Wide<T> SumFew(const T* x, int count) {
  constexpr int kSize = Min(kLanes<T>, 8);
  using Sums = Vector<Wide<T>, kSize>;
  static constexpr Wide<T> kPositions[] = {0, 1, 2, 3, 4, 5, 6, 7};
  Sums sums = {};
  for (int i = 0; i < 8; i += kSize) {
    sums += Load<kSize>(kPositions + i) < Wide<T>(count) ? Load<kSize>(x + i) : Sums{};
  }
  return SumLanes(sums);
}

template <typename T, int kWidth, typename Index>
void SumRuns(const MapArgs args, const Slice slice, int64_t row, int64_t end_row) {
  const auto* offsets = static_cast<const Index*>(args.target.index.data);
  const int64_t used = Offsets(args.target.index, args.target.rows, args.shape.entries).end();
  const T* x = static_cast<const T*>(args.x) + slice.source_offset;
  T* out = static_cast<T*>(args.out) + slice.target_offset;
  const bool is_bare = kWidth == 1 && args.operation == Operation::kSum && !args.fill &&
                       !args.last_offset_sign && !args.target.divisors &&
                       args.target.example_gap == 0;
  const int64_t bare_starts = is_bare ? Max<int64_t>(used - 7, 0) : 0;
  for (; row < end_row; ++row) {
    const int64_t first = offsets[row], count = static_cast<uint64_t>(offsets[row + 1]) - first;
    if (InRange(count, 9) && InRange(first, bare_starts)) [[likely]] {
      out[row] = Narrow<T>(SumFew(x + first, count));
      continue;
    }
    const int64_t begin = Clamp(first, 0, used), end = Clamp(offsets[row + 1], begin, used);
    Exact<T> totals[kWidth] = {};
    for (int64_t entry = begin; entry < end; ++entry) AddRow<kWidth>(totals, x + entry * kWidth);
    Wide<T> sums[kWidth];
    std::copy_n(totals, kWidth, sums);
    if (begin < end) {
      WriteSum(args, row, sums, kWidth, out + args.target.Locate(row));
    } else if (args.operation != Operation::kAddTo) {
      FillRow(out + args.target.Locate(row), kWidth, FillOf<T>(args, row));
    }
  }
}

template <typename T, int kWidth>
void SumByOffsets(const MapArgs& args, const cpu::Threads& threads) {
  const Grouping grouping = {args.shape.entries, args.target.rows, true, args.target.index};
  auto* sum =
      args.target.index.is_64_bit ? SumRuns<T, kWidth, int64_t> : SumRuns<T, kWidth, int32_t>;
  Slices(args).ForEach(grouping.places + grouping.rows, threads,
                       [&](const Slice& slice, int64_t first, int64_t last) {
                         sum(args, slice, grouping.RowAtStep(first, true),
                             grouping.RowAtStep(last, true));
                       });
}

template <typename T, int kWidth, typename Index>
void AddEntries(const Side target, const T* x, int64_t begin, int64_t end, Exact<T>* totals) {
  const auto* ids = static_cast<const Index*>(target.index.data);
  const int64_t plain_rows = target.skips ? 0 : target.rows;
  for (int64_t entry = begin; entry < end; ++entry) {
    int64_t row = ids[entry];
    if (!InRange(row, plain_rows)) [[unlikely]] {
      if ((row = target.RowOfId(row)) < 0) continue;
    }
    AddRow<kWidth>(totals + row * kWidth, x + entry * kWidth);
  }
}

template <typename T, int kWidth>
void SumByIds(const MapArgs& args, const cpu::Threads& threads) {
  auto* add =
      args.target.index.is_64_bit ? AddEntries<T, kWidth, int64_t> : AddEntries<T, kWidth, int32_t>;
  SumInTotals<T, Exact<T>>(
      args, threads, [&](Slice slice, int64_t begin, int64_t end, Exact<T>* totals) {
        add(args.target, static_cast<const T*>(args.x) + slice.source_offset, begin, end, totals);
      });
}

template <typename T, int kWidth = 4>
void SumNarrowRows(const MapArgs& args, const cpu::Threads& threads) {
  if constexpr (kWidth > 1) {
    if (args.shape.row_size() < kWidth) return SumNarrowRows<T, kWidth - 1>(args, threads);
  }
  const bool by_offsets = args.target.addressing == Addressing::kOffsets;
  (by_offsets ? SumByOffsets<T, kWidth> : SumByIds<T, kWidth>)(args, threads);
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
