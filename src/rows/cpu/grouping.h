// Entries in the order of their targets, and how they are shared among tasks.
#pragma once

#include "rows/cpu/engine.h"

namespace jaxops::rows {

// Gives the rows of entries that are asked for in rising order.
class RowCursor {
 public:
  RowCursor(const Side& side, int64_t entries, int64_t first) : side_(side) {
    if (side.addressing != Addressing::kOffsets) return;
    end_ = Offsets(side.index, side.rows, entries).end();
    row_ = Max<int64_t>(side.RowOfEntry(first, entries), 0);
  }

  int64_t operator()(int64_t entry) {
    if (side_.addressing == Addressing::kPosition) return entry;
    if (side_.addressing != Addressing::kOffsets) return side_.RowOfId(side_.index[entry]);
    if (entry >= end_) return kSkipped;
    while (side_.index[row_ + 1] <= entry) ++row_;
    return row_;
  }

 private:
  const Side& side_;
  int64_t end_ = 0, row_ = 0;
};

// A place is an entry's position in the order of the targets.
struct Grouping {
  int64_t places;
  int64_t rows;
  bool by_offsets;
  IndexArray targets;  // offsets, or each place's row; those out of range are absent
  Order order;
  Side source;  // by position or by ids
  int64_t entries;

  Order::Item At(int64_t place) const { return order.At(place, entries); }
  int64_t Source(Order::Item item) const {
    if (!item.is_present) return kSkipped;
    return source.index ? source.RowOfId(source.index[item.entry]) : item.entry;
  }

  int64_t FirstPlace(int64_t row) const;
  // The row at which a task starts, `step` steps along the merge path of entries and row ends.
  // Without `rows_are_steps` or offsets, only entries count.
  int64_t RowAtStep(int64_t step, bool rows_are_steps) const;
};

// Sorts stably where it has to. It leaves out entries without a target or past the last offset.
Status GroupByTarget(int64_t entries, const Side& source, const Side& target, Order order,
                     Workspace& workspace, const cpu::Threads& threads, Grouping& grouping);

// Calls `visit(row, begin, end)` for each row of [first_row, end_row), or only for those with
// places. Ids that are not in fact sorted are passed over.
template <typename Visit>
void ForEachRun(const Grouping& grouping, int64_t first_row, int64_t end_row, bool visits_empty,
                Visit visit) {
  const IndexArray targets = grouping.targets;
  const bool by_offsets = grouping.by_offsets;
  const int64_t last = grouping.FirstPlace(end_row);
  int64_t begin = grouping.FirstPlace(first_row);
  for (int64_t row = first_row; row < end_row; ++row) {
    int64_t end = begin;
    if (by_offsets) {
      end = Clamp(targets[row + 1], begin, last);
    } else {
      while (begin < last && targets[begin] < row) ++begin;
      if (!visits_empty && (begin >= last || (row = targets[begin]) >= end_row)) return;
      for (end = begin; end < last && targets[end] == row;) ++end;
    }
    visit(row, begin, end);
    begin = end;
  }
}

}  // namespace jaxops::rows
