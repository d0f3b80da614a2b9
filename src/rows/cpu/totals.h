// Sums by ids without a sort: each part of the entries is added to totals of its own for all rows.
#pragma once

#include <cmath>
#include <functional>
#include <memory>

#include "rows/cpu/slices.h"

namespace jaxops::rows::JAXOPS_LEVEL {

template <typename T>
using Exact = std::conditional_t<kIsFloat<T>, double, T>;

// `totals` is [parts, rows, width]. Adding a total of zero leaves the base's bits alone.
template <typename T, typename Total>
void WriteTotals(const MapArgs args, const Total* totals, int64_t parts, int64_t begin, int64_t end,
                 T* out) {
  const Side& target = args.target;
  const int64_t width = target.row_size;
  const auto* divisors = static_cast<const Wide<T>*>(target.divisors);
  const bool adds = args.operation == Operation::kAddTo;
  // Rows are consecutive, unless they belong to different examples or have a divisor each.
  const int64_t run = divisors || target.example_gap != 0 ? 1 : end - begin;
  for (int64_t row = begin; row < end; row += run) {
    T* to = out + target.Locate(row);
    ForVectors<T>(run * width, [&](int64_t i, auto n) {
      const Total* from = totals + row * width + i;
      auto total = Load<n>(from);
      for (int64_t part = 1; part < parts; ++part)
        total += Load<n>(from + part * target.rows * width);
      auto sum = __builtin_convertvector(total, Vector<Wide<T>, n>);
      if (divisors) sum = sum == 0 ? sum : sum / divisors[row];
      if (adds) sum = sum == 0 ? Load<n>(to + i) : sum + Load<n>(to + i);
      Store<n>(to + i, sum);
    });
  }
}

// `add(slice, begin, end, totals)` adds those entries to [rows, width] zeros.
template <typename T, typename Total>
void SumInTotals(const MapArgs& args, const cpu::Threads& threads,
                 const std::function<void(Slice, int64_t, int64_t, Total*)>& add) {
  constexpr int64_t kLeastEntries = 1 << 15, kTotalsToWrite = 1 << 16;
  const int64_t entries = args.shape.entries, rows = args.target.rows, outer = args.shape.outer;
  const int64_t size = rows * args.target.row_size,
                rows_to_write = CeilDiv(kTotalsToWrite, args.target.row_size);
  // One long slice is summed in parts, whose number depends on the shapes alone. Each costs a
  // pass over all totals, so it grows as the root of the entries to a row.
  const int64_t most = Min<int64_t>(std::sqrt(entries / (2 * rows)), entries / kLeastEntries);
  const int64_t parts = outer > 1 ? 1 : std::bit_floor<uint64_t>(Clamp(most, 1, 16));
  const int64_t part = CeilDiv(entries, parts), group = CeilDiv(kLeastEntries, entries);
  const bool is_in_place = std::is_same_v<T, Total> && parts == 1 &&
                           args.operation == Operation::kSum && !args.target.divisors &&
                           args.target.example_gap == 0;
  const Slices slices(args);
  threads.ForEach(CeilDiv(outer, group), [&](int64_t task) {
    const std::unique_ptr<Total[]> spare(is_in_place ? nullptr : new Total[parts * size]);
    if (spare) cpu::PrepareToFill(spare.get(), parts * size * sizeof(Total));
    for (int64_t i = task * group; i < Min((task + 1) * group, outer); ++i) {
      const Slice slice = slices[i];
      T* out = static_cast<T*>(args.out) + slice.target_offset;
      Total* totals = spare ? spare.get() : reinterpret_cast<Total*>(out);
      threads.ForEach(parts, [&](int64_t p) {
        std::fill_n(totals + p * size, size, 0);
        add(slice, p * part, Min((p + 1) * part, entries), totals + p * size);
      });
      if (is_in_place) continue;
      threads.ForEach(CeilDiv(rows, rows_to_write), [&](int64_t r) {
        WriteTotals(args, totals, parts, r * rows_to_write, Min((r + 1) * rows_to_write, rows),
                    out);
      });
    }
  });
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
