// Sums of short float32 rows by unsorted ids, for which a sort would cost more than the sum. After
// every 64 terms a row's total moves to float64, which blocks the sum.
#pragma once

#include <unordered_map>
#include <vector>

#include "rows/cpu/totals.h"

namespace jaxops::rows::JAXOPS_LEVEL {

// As for narrow rows, each needs a total, which does not say whether it has entries.
inline bool IsScatteredSum(const MapArgs& args) {
  const bool is_sum = args.operation == Operation::kSum || args.operation == Operation::kAddTo;
  const bool is_plain = !args.source.winners && !args.target.winners && !args.fill &&
                        !args.last_offset_sign && (!args.weights || args.shape.heads == 1);
  return is_sum && is_plain && args.dtype == DType::kFloat32 &&
         args.target.addressing == Addressing::kIndices && args.target.rows <= args.shape.entries &&
         args.shape.row_size() <= 32;
}

// For `width` of at least kSize. A last vector overlaps the one before, so it is read first.
template <int kSize>
JAXOPS_INLINE void AddScaledRow(float* total, const float* row, float scale, int64_t width) {
  const auto sum = [&](int64_t i) { return Load<kSize>(total + i) + scale * Load<kSize>(row + i); };
  const auto last = sum(width - kSize);
  for (int64_t i = 0; i < width - kSize; i += kSize) Store<kSize>(total + i, sum(i));
  Store<kSize>(total + width - kSize, last);
}

JAXOPS_INLINE void PrefetchRowOf(const Side& side, int64_t entry, const float* array) {
  const int64_t id = side.index[entry];
  if (InRange(id, side.rows)) PrefetchRow(array + id * side.row_size, side.row_size);
}

class LongRows {
 public:
  LongRows(float* totals, int64_t width) : totals_(totals), width_(width) {}

  [[gnu::noinline]] void MoveOut(int64_t row) {
    std::vector<double>& sums = sums_.try_emplace(row, width_).first->second;
    for (int64_t i = 0; i < width_; ++i) sums[i] += totals_[row * width_ + i];
    std::fill_n(totals_ + row * width_, width_, 0);
  }

  void MoveAllBack() const {
    for (const auto& [row, sums] : sums_) {
      for (int64_t i = 0; i < width_; ++i) totals_[row * width_ + i] += sums[i];
    }
  }

 private:
  float* totals_;
  int64_t width_;
  std::unordered_map<int64_t, std::vector<double>> sums_;
};

// Bare entries have no weights, and their own rows of `x`.
template <int kSize, bool kIsBare>
void ScatterEntries(const MapArgs args, const Slice slice, int64_t begin, int64_t end,
                    float* totals) {
  constexpr int kBlock = 64, kAhead = 24;
  const Side &source = args.source, &target = args.target;
  const int64_t width = slice.columns, plain_rows = target.skips ? 0 : target.rows;
  const float* x = static_cast<const float*>(args.x) + slice.source_offset;
  const bool outgrows_cache = target.rows * width * sizeof(float) > 1 << 20;
  std::vector<uint8_t> counts(target.rows);
  LongRows long_rows(totals, width);
  RowCursor sources(source, args.shape.entries, begin);
  for (int64_t entry = begin; entry < end; ++entry) {
    if (outgrows_cache && entry + kAhead < end) {
      PrefetchRowOf(target, entry + kAhead, totals);
      if (!kIsBare && source.addressing == Addressing::kIndices)
        PrefetchRowOf(source, entry + kAhead, x);
    }
    int64_t row = target.index[entry];
    if (!InRange(row, plain_rows)) [[unlikely]] {
      if ((row = target.RowOfId(row)) < 0) continue;
    }
    float* total = totals + row * width;
    if constexpr (kIsBare) {
      AddScaledRow<kSize>(total, x + entry * width, 1, width);
    } else if (const int64_t from = sources(entry); from >= 0) [[likely]] {
      AddScaledRow<kSize>(total, x + source.Locate(from), ScaleOf<float>(args, slice, entry, from),
                          width);
    } else if (args.strict && from == kOutOfRange) {
      FillRow(total, width, Invalid<float>());
    }
    if (++counts[row] % kBlock == 0) [[unlikely]]
      long_rows.MoveOut(row);
  }
  long_rows.MoveAllBack();
}

template <int kSize = kLanes<float>>
void SumScattered(const MapArgs& args, const cpu::Threads& threads) {
  if constexpr (kSize > 1) {
    if (args.shape.row_size() < kSize) return SumScattered<kSize / 2>(args, threads);
  }
  const bool is_bare = args.source.addressing == Addressing::kPosition && !args.weights &&
                       !args.source.divisors && args.source.example_gap == 0;
  auto* add = is_bare ? ScatterEntries<kSize, true> : ScatterEntries<kSize, false>;
  SumInTotals<float, float>(args, threads, [&](auto... part) { add(args, part...); });
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
