// The segmented reduction. A task owns whole target rows, so no sum depends on the tasks.
#pragma once

#include "rows/cpu/reducer.h"

namespace jaxops::rows::JAXOPS_LEVEL {

// Writes the `values` of a row that has entries, and is not invalid.
template <typename T>
JAXOPS_INLINE void WriteSum(const MapArgs& args, int64_t row, const Wide<T>* values,
                            int64_t columns, T* out) {
  const auto* divisors = static_cast<const Wide<T>*>(args.target.divisors);
  const bool adds = args.operation == Operation::kAddTo;
  const auto write = [&](int64_t i, auto n) {
    const auto sum = divisors ? Load<n>(values + i) / divisors[row] : Load<n>(values + i);
    Store<n>(out + i, adds ? sum + Load<n>(out + i) : sum);
  };
  const int64_t rest = adds || columns < kLanes<T> ? 0 : columns % kLanes<T>;
  ForVectors<T>(columns - rest, write);
  if (rest > 0) write(columns - kLanes<T>, Size<kLanes<T>>{});
}

template <typename T, Mode kMode>
void ReduceRows(const MapArgs& args, const Grouping& grouping, const cpu::Threads& threads) {
  const bool writes_all = args.operation != Operation::kAddTo;
  const bool is_min = args.operation == Operation::kMin;
  const int64_t steps = grouping.places + (writes_all || grouping.by_offsets ? grouping.rows : 0);
  Slices(args).ForEach(
      steps, threads, [&](const Slice& slice, int64_t first_step, int64_t end_step) {
        const int64_t first_row = grouping.RowAtStep(first_step, writes_all),
                      columns = slice.columns;
        const int64_t end_row = grouping.RowAtStep(end_step, writes_all);
        Reducer<T, kMode> reducer(args, grouping, slice, grouping.FirstPlace(end_row));
        ForEachRun(grouping, first_row, end_row, writes_all,
                   [&](int64_t row, int64_t begin, int64_t end) {
                     const int64_t offset = args.target.Locate(row) + slice.target_offset;
                     T* out = static_cast<T*>(args.out) + offset;
                     if (!writes_all) PrefetchRow(out, columns);
                     reducer.Reduce(row, begin, end);
                     if (reducer.is_invalid) {
                       FillRow(out, columns, Invalid<T>());
                     } else if (!reducer.is_present) {
                       if (writes_all) FillRow(out, columns, FillOf<T>(args, row));
                     } else if constexpr (IsSum(kMode)) {
                       WriteSum(args, row, reducer.values(), columns, out);
                     } else {
                       ForVectors<T>(columns, [&](int64_t i, auto n) {
                         Store<n>(out + i, reducer.Mirror(is_min, Load<n>(reducer.values() + i)));
                       });
                     }
                     if constexpr (kMode == Mode::kExtremumWithWinners) {
                       if (reducer.is_present)
                         std::copy_n(reducer.winners(), columns, args.out_winners + offset);
                       if (!reducer.is_present) std::fill_n(args.out_winners + offset, columns, -1);
                     }
                   });
      });
}

template <typename T>
Status Reduce(const MapArgs& args, Workspace workspace, const cpu::Threads& threads) {
  Grouping grouping;
  JAXOPS_TRY(GroupByTarget(args.shape.entries, args.source, args.target, args.order, workspace,
                           threads, grouping));
  const bool is_sum = args.operation != Operation::kMax && args.operation != Operation::kMin;
  if (args.HasFeatureWeights()) {
    if constexpr (kIsFloat<T>) ReduceRows<T, Mode::kFeatureSum>(args, grouping, threads);
  } else if (!args.source.winners && !args.target.winners && !args.out_winners) {
    (is_sum ? ReduceRows<T, Mode::kSum> : ReduceRows<T, Mode::kExtremum>)(args, grouping, threads);
  } else if constexpr (kIsFloat<T>) {
    (is_sum ? ReduceRows<T, Mode::kMaskedSum>
            : ReduceRows<T, Mode::kExtremumWithWinners>)(args, grouping, threads);
  } else {
    return Status::Error("integers have no derivatives");
  }
  return Status::Ok();
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
