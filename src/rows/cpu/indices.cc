// The calls that see only ids and counts.
#include <algorithm>

#include "rows/cpu/grouping.h"

namespace jaxops::rows {

Status Run(const DuplicatesArgs& args, Workspace workspace, const cpu::Threads& threads) {
  Side side = args.side;
  if (args.order.entries) side.addressing = Addressing::kSortedIndices;
  Grouping grouping;
  JAXOPS_TRY(GroupByTarget(args.entries, {}, side, args.order, workspace, threads, grouping));
  if (args.is_last) std::fill_n(args.is_last, args.entries, false);
  if (args.counts) std::fill_n(args.counts, args.entries, 0);
  ForEachRun(grouping, 0, grouping.rows, false, [&](int64_t, int64_t begin, int64_t end) {
    if (args.is_last) args.is_last[grouping.At(end - 1).entry] = true;
    for (int64_t p = begin; args.counts && p < end; ++p)
      args.counts[grouping.At(p).entry] = end - begin;
  });
  return Status::Ok();
}

template <typename Index>
static void FindStarts(const StartsArgs args) {
  int64_t entry = 0;
  for (int64_t row = 0; row <= args.rows; ++row) {
    while (entry < args.entries && args.ids[entry] < row) ++entry;
    static_cast<Index*>(args.starts)[row] = entry;
  }
}

Status Run(const StartsArgs& args, const cpu::Threads&) {
  args.starts_are_64_bit ? FindStarts<int64_t>(args) : FindStarts<int32_t>(args);
  return Status::Ok();
}

template <typename Count, typename Index>
static void SumCounts(const Count* counts, int64_t rows, uint64_t entries, Index* offsets) {
  // The first loop ends at a count that passes `entries`, as a negative one does when unsigned.
  int64_t row = offsets[0] = 0;
  for (uint64_t total = 0; row < rows; offsets[++row] = total) {
    const uint64_t count = int64_t{counts[row]};
    if (count > entries - total) break;
    total += count;
  }
  for (; row < rows && counts[row] >= 0; ++row) offsets[row + 1] = entries;
  std::fill(offsets + row + 1, offsets + rows + 1, -1);
}

template <typename Index>
static void SumCounts(const OffsetsArgs& args) {
  const auto sum = [&]<typename Count>(Count) {
    SumCounts(static_cast<const Count*>(args.counts.data), args.rows, args.entries,
              static_cast<Index*>(args.offsets));
  };
  args.counts.is_64_bit ? sum(int64_t{}) : sum(int32_t{});
}

Status Run(const OffsetsArgs& args, Workspace, const cpu::Threads&) {
  args.offsets_are_64_bit ? SumCounts<int64_t>(args) : SumCounts<int32_t>(args);
  return Status::Ok();
}

}  // namespace jaxops::rows
