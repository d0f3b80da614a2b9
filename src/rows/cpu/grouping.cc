#include "rows/cpu/grouping.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace jaxops::rows {

int64_t Grouping::FirstPlace(int64_t row) const {
  if (by_offsets) return Offsets(targets, rows, places)[row];
  return PartitionPoint(0, places, [&](int64_t place) { return targets[place] < row; });
}

int64_t Grouping::RowAtStep(int64_t step, bool rows_are_steps) const {
  if (by_offsets)
    return PartitionPoint(0, rows, [&](int64_t r) { return r + FirstPlace(r) < step; });
  const auto row_of = [&](int64_t place) { return Clamp(targets[place], 0, rows); };
  if (!rows_are_steps) return step < places ? row_of(step) : rows;
  const int64_t place = PartitionPoint(0, places, [&](int64_t p) { return p + row_of(p) < step; });
  return Clamp(step - place, 0, rows);
}

namespace {

template <typename Index>
struct Lists {
  Index *rows, *entries;

  Status Take(int64_t count, Workspace& workspace) {
    JAXOPS_TRY(workspace.Take(count, rows));
    return workspace.Take(count, entries);
  }
};

// Runs of entries, each counted and moved by one task.
class Chunks {
 public:
  Chunks(int64_t entries, const cpu::Threads& threads)
      : entries_(entries), count_(Clamp(entries >> 15, 1, threads.count)), threads_(threads) {}

  int64_t count() const { return count_; }

  template <typename Visit>
  void ForEach(Visit visit) const {
    const int64_t size = CeilDiv(entries_, count_);
    threads_.ForEach(count_, [&](int64_t i) { visit(i, i * size, Min((i + 1) * size, entries_)); });
  }

 private:
  int64_t entries_, count_;
  const cpu::Threads& threads_;
};

// A radix sort, from the least significant digit on. A digit's counters stay in the first cache.
// Entries without a row come last.
template <typename Index>
void SortByRow(const Side& target, int64_t entries, bool marks, Lists<Index> lists,
               Lists<Index> spare, const cpu::Threads& threads) {
  const int bits = std::bit_width<uint64_t>(target.rows);
  const int passes = CeilDiv(bits, Clamp(std::bit_width<uint64_t>(entries), 4, 11));
  const int digit_bits = CeilDiv(bits, Max(passes, 1)), digits = 1 << digit_bits;
  if (passes % 2) std::swap(lists, spare);  // so that the last pass writes the caller's `lists`
  const Chunks chunks(entries, threads);
  chunks.ForEach([=](int64_t, int64_t begin, int64_t end) {
    for (int64_t e = begin; e < end; ++e) {
      const int64_t id = target.index[e], row = target.RowOfId(id);
      lists.rows[e] = row < 0 ? target.rows : row;
      lists.entries[e] = marks && id < 0 ? e - entries : e;
    }
  });
  std::vector<Index> counters(chunks.count() * digits);
  for (int pass = 0; pass < passes; ++pass, std::swap(lists, spare)) {
    const int shift = pass * digit_bits;
    std::fill(counters.begin(), counters.end(), 0);
    chunks.ForEach([&counters, lists, shift, digits](int64_t chunk, int64_t begin, int64_t end) {
      Index* own = &counters[chunk * digits];
      for (int64_t e = begin; e < end; ++e) ++own[lists.rows[e] >> shift & (digits - 1)];
    });
    Index total = 0;
    for (int digit = 0; digit < digits; ++digit) {
      for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
        Index& counter = counters[chunk * digits + digit];
        counter = (total += counter) - counter;
      }
    }
    chunks.ForEach([=, &counters](int64_t chunk, int64_t begin, int64_t end) {
      Index* own = &counters[chunk * digits];
      for (int64_t e = begin; e < end; ++e) {
        const Index row = lists.rows[e], place = own[row >> shift & (digits - 1)]++;
        spare.rows[place] = row, spare.entries[place] = lists.entries[e];
      }
    });
  }
}

// Sorted ids that wrap are two sorted runs: the negative ids, and the rest.
template <typename Index>
int64_t MergeRuns(const Side& target, int64_t entries, Lists<Index> lists) {
  const IndexArray ids = target.index;
  const int64_t negatives = PartitionPoint(0, entries, [&](int64_t e) { return ids[e] < 0; });
  int64_t places = 0;
  for (int64_t low = 0, high = negatives; low < negatives || high < entries;) {
    const bool takes_low =
        high == entries ||
        (low < negatives && Min<int64_t>(ids[low], 0) + target.rows <= ids[high]);
    const int64_t entry = takes_low ? low++ : high++, row = target.RowOfId(ids[entry]);
    if (row >= 0) lists.rows[places] = row, lists.entries[places++] = entry;
  }
  return places;
}

template <typename Index>
Status Arrange(const Side& target, Workspace& workspace, const cpu::Threads& threads,
               Grouping& grouping) {
  Side& source = grouping.source;
  int64_t& places = grouping.places;
  if (source.addressing == Addressing::kOffsets) {
    const Offsets offsets(source.index, source.rows, places);
    Index* sources;
    JAXOPS_TRY(workspace.Take(places, sources));
    for (int64_t row = 0; row < source.rows; ++row) {
      std::fill(sources + offsets[row], sources + Max(offsets[row], offsets[row + 1]), row);
    }
    places = offsets.end();
    source.addressing = Addressing::kIndices, source.index = IndexArray(sources);
    source.skips = source.wrap = false;
  }
  const bool is_sorted = target.addressing == Addressing::kSortedIndices;
  if (grouping.by_offsets || (is_sorted && !(target.wrap && target.index[0] < 0)))
    return Status::Ok();
  Lists<Index> lists, spare;
  JAXOPS_TRY(lists.Take(places, workspace));
  if (is_sorted) {
    places = MergeRuns(target, places, lists);
  } else {
    JAXOPS_TRY(spare.Take(places, workspace));
    SortByRow(target, places, false, lists, spare, threads);
    places = std::lower_bound(lists.rows, lists.rows + places, target.rows) - lists.rows;
  }
  grouping.targets = IndexArray(lists.rows), grouping.order = {IndexArray(lists.entries)};
  return Status::Ok();
}

template <typename Index>
Status SortInto(const SortArgs& args, Workspace workspace, const cpu::Threads& threads) {
  const Lists<Index> lists = {static_cast<Index*>(args.rows), static_cast<Index*>(args.order)};
  Lists<Index> spare;
  JAXOPS_TRY(spare.Take(args.entries, workspace));
  SortByRow(args.side, args.entries, args.side.wrap, lists, spare, threads);
  return Status::Ok();
}

}  // namespace

Status GroupByTarget(int64_t entries, const Side& source, const Side& target, Order order,
                     Workspace& workspace, const cpu::Threads& threads, Grouping& grouping) {
  grouping = {.places = entries,
              .rows = target.rows,
              .by_offsets = target.addressing == Addressing::kOffsets,
              .targets = target.index,
              .order = order,
              .source = source,
              .entries = entries};
  return Max(entries, Max(source.rows, target.rows)) >= INT32_MAX
             ? Arrange<int64_t>(target, workspace, threads, grouping)
             : Arrange<int32_t>(target, workspace, threads, grouping);
}

Status Run(const SortArgs& args, Workspace workspace, const cpu::Threads& threads) {
  return (args.are_64_bit ? SortInto<int64_t> : SortInto<int32_t>)(args, workspace, threads);
}

}  // namespace jaxops::rows
