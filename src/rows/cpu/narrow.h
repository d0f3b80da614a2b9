// Plain sums of rows of up to four elements, for which a sort or staging would cost more than the
// sum. They add up in float64, which needs no blocking.
#pragma once

#include <cmath>
#include <memory>

#include "rows/cpu/reduce.h"

namespace jaxops::rows::JAXOPS_LEVEL {

template <typename T>
using Exact = std::conditional_t<kIsFloat<T>, double, T>;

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
  std::fill_n(totals, target.rows * kWidth, 0);
  for (int64_t entry = begin; entry < end; ++entry) {
    int64_t row = ids[entry];
    if (!InRange(row, plain_rows)) [[unlikely]] {
      if ((row = target.RowOfId(row)) < 0) continue;
    }
    AddRow<kWidth>(totals + row * kWidth, x + entry * kWidth);
  }
}

// `totals` is [parts, rows, kWidth]. Adding a total of zero leaves the base's bits alone.
template <typename T, int kWidth>
void WriteTotals(const MapArgs args, Exact<T>* totals, int64_t parts, int64_t begin, int64_t end,
                 T* out) {
  const Side& target = args.target;
  const auto* divisors = static_cast<const Wide<T>*>(target.divisors);
  const bool adds = args.operation == Operation::kAddTo;
  // Rows are consecutive, unless they belong to different examples or have a divisor each.
  const int64_t run = divisors || target.example_gap != 0 ? 1 : end - begin;
  for (int64_t row = begin; row < end; row += run) {
    T* to = out + target.Locate(row);
    ForVectors<T>(run * kWidth, [&](int64_t i, auto n) {
      const Exact<T>* from = totals + row * kWidth + i;
      auto total = Load<n>(from);
      for (int64_t part = 1; part < parts; ++part)
        total += Load<n>(from + part * target.rows * kWidth);
      auto sum = __builtin_convertvector(total, Vector<Wide<T>, n>);
      if (divisors) sum = sum == 0 ? sum : sum / divisors[row];
      if (adds) sum = sum == 0 ? Load<n>(to + i) : sum + Load<n>(to + i);
      Store<n>(to + i, sum);
    });
  }
}

template <typename T, int kWidth>
void SumByIds(const MapArgs& args, const cpu::Threads& threads) {
  constexpr int64_t kLeastEntries = 1 << 15, kRowsToWrite = 1 << 14;
  const int64_t entries = args.shape.entries, rows = args.target.rows, outer = args.shape.outer;
  auto* add =
      args.target.index.is_64_bit ? AddEntries<T, kWidth, int64_t> : AddEntries<T, kWidth, int32_t>;
  // One long slice is summed in parts, whose number depends on the shapes alone. Each costs a
  // pass over all totals, so it grows as the root of the entries to a row.
  const int64_t most = Min<int64_t>(std::sqrt(entries / (2 * rows)), entries / kLeastEntries);
  const int64_t parts = outer > 1 ? 1 : std::bit_floor<uint64_t>(Clamp(most, 1, 16));
  const int64_t part = CeilDiv(entries, parts), group = CeilDiv(kLeastEntries, entries);
  const Slices slices(args);
  threads.ForEach(CeilDiv(outer, group), [&](int64_t task) {
    const std::unique_ptr<Exact<T>[]> totals(new Exact<T>[parts * rows * kWidth]);
    for (int64_t i = task * group; i < Min((task + 1) * group, outer); ++i) {
      const Slice slice = slices[i];
      threads.ForEach(parts, [&](int64_t p) {
        add(args.target, static_cast<const T*>(args.x) + slice.source_offset, p * part,
            Min((p + 1) * part, entries), &totals[p * rows * kWidth]);
      });
      threads.ForEach(CeilDiv(rows, kRowsToWrite), [&](int64_t r) {
        WriteTotals<T, kWidth>(args, totals.get(), parts, r * kRowsToWrite,
                               Min((r + 1) * kRowsToWrite, rows),
                               static_cast<T*>(args.out) + slice.target_offset);
      });
    }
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
