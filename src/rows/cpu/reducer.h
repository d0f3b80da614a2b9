// Reduces one target row's entries at a time, into a row of wide values.
#pragma once

#include <vector>

#include "rows/cpu/slices.h"

namespace jaxops::rows::JAXOPS_LEVEL {

enum class Mode { kSum, kFeatureSum, kMaskedSum, kExtremum, kExtremumWithWinners };

constexpr bool IsSum(Mode mode) { return mode < Mode::kExtremum; }

template <typename T, Mode kMode>
class Reducer {
  using Real = Wide<T>;
  static constexpr bool kIsSum = IsSum(kMode);
  // Sums nest in levels of 64 terms, which blocks them.
  static constexpr int kBatchBits = 6, kBatch = 1 << kBatchBits;
  static constexpr int kStageSize = 512, kMostAhead = 32;

 public:
  // It stages no place from `end` on.
  Reducer(const MapArgs& args, const Grouping& grouping, const Slice& slice, int64_t end)
      : args_(args),
        grouping_(grouping),
        slice_(slice),
        end_(end),
        ahead_(Clamp(16384 / (slice.columns * sizeof(T)), 4, kMostAhead)),
        values_(slice.columns),
        factors_(kMode == Mode::kFeatureSum ? slice.columns : 0),
        winners_(kMode == Mode::kExtremumWithWinners ? slice.columns : 0) {}

  // Of the last run. A minimum's values are mirrored.
  bool is_present = false, is_invalid = false;
  Real* values() { return values_.data(); }
  const int32_t* winners() const { return winners_.data(); }

  JAXOPS_INLINE static auto Mirror(bool is_min, auto values) {
    if constexpr (kIsFloat<T>) {
      return is_min ? -values : values;
    } else {
      return is_min ? ~values : values;
    }
  }

  void Reduce(int64_t target, int64_t begin, int64_t end) {
    is_present = is_invalid = false;
    int64_t batches = 0;
    for (; begin < end; begin += kBatch, ++batches) {
      const int count = Min<int64_t>(end - begin, kBatch);
      if (begin < first_ || begin + count > usable_end_) Stage(begin, count);
      if (kIsSum && batches > 0) Carry(batches);
      const int slot = begin - first_;
      if constexpr (kMode == Mode::kMaskedSum) AimAtWinners(target, slot, count);
      if constexpr (kMode == Mode::kFeatureSum) {
        SumByFeature(slot, count);
      } else {
        ReduceColumns<kLanes<T>>(slot, count);
      }
      is_present |= !has_absent_ || NoteAbsent(slot, count);
    }
    for (int level = 0; kIsSum && batches > 1 && (batches - 1) >> kBatchBits * level; ++level) {
      Drain(&levels_[level * slice_.columns], values());
    }
  }

 private:
  void Stage(int64_t first, int least) {
    const int count = Max<int64_t>(Min<int64_t>(end_ - first, kStageSize), least);
    first_ = first, usable_end_ = first + count - (count == kStageSize ? kMostAhead : 0);
    has_absent_ = false;
    are_plain_ = kMode == Mode::kSum && StagePlainIds(first, count);
    if (!are_plain_) StageEntries(first, count);
    std::fill_n(rows_ + count, kMostAhead, rows_[count - 1]);
  }

  // The usual lookup, in a loop that is vectorised. False if any id needs more thought.
  bool StagePlainIds(int64_t first, int count) {
    const Side& side = grouping_.source;
    const bool is_plain = !args_.weights && !side.divisors && !side.skips && side.example_gap == 0;
    const bool is_small = !side.index.is_64_bit && Max(side.rows, side.row_size) <= INT32_MAX;
    if (!is_plain || !is_small || !side.index || grouping_.order.entries) return false;
    const auto* ids = static_cast<const uint32_t*>(side.index.data) + first;
    const uintptr_t x =
        reinterpret_cast<uintptr_t>(static_cast<const T*>(args_.x) + slice_.source_offset);
    const uint32_t row_size = side.row_size;
    uint32_t largest = 0;
    for (int i = 0; i < count; ++i) {
      largest = Max(largest, ids[i]);
      rows_[i] = reinterpret_cast<const T*>(x + uint64_t{ids[i]} * row_size * sizeof(T));
    }
    return largest < side.rows;
  }

  void StageEntries(int64_t first, int count) {
    const Grouping grouping = grouping_;  // a copy, which the stores below cannot change
    const Side source = args_.source;
    const T* x = static_cast<const T*>(args_.x) + slice_.source_offset;
    const bool is_scaled = args_.weights || source.divisors;
    for (int i = 0; i < count; ++i) {
      const Order::Item item = grouping.At(first + i);
      const int64_t entry = item.entry, row = grouping.Source(item);
      sources_[i] = row;
      has_absent_ |= row < 0;
      rows_[i] = row < 0 ? nullptr : x + source.Locate(row);
      if constexpr (kMode == Mode::kSum) {
        scales_[i] = is_scaled && row >= 0 ? ScaleOf<T>(args_, slice_, entry, row) : 1;
      } else if constexpr (kMode == Mode::kFeatureSum) {
        weight_offsets_[i] = entry * args_.shape.heads + slice_.weight_offset;
      } else {
        numbers_[i] = args_.shape.WithinExample(Max<int64_t>(entry, 0));
      }
    }
  }

  void AimAtWinners(int64_t target, int slot, int count) {
    const int32_t* of_sources = args_.source.winners;
    for (int i = slot; i < slot + count; ++i) {
      if (!rows_[i]) continue;
      masks_[i] = of_sources
                      ? of_sources + (rows_[i] - static_cast<const T*>(args_.x))
                      : args_.target.winners + args_.target.Locate(target) + slice_.target_offset;
    }
  }

  // Returns whether any entry is present.
  bool NoteAbsent(int slot, int count) {
    const int64_t *begin = sources_ + slot, *end = begin + count;
    is_invalid |= args_.strict && std::find(begin, end, kOutOfRange) != end;
    return *std::max_element(begin, end) >= 0;
  }

  void Drain(Real* from, Real* to) const {
    ForVectors<T>(slice_.columns, [&](int64_t i, auto n) {
      Store<n>(to + i, Load<n>(to + i) + Load<n>(from + i));
      Store<n>(from + i, Vector<Real, n>{});
    });
  }

  // Moves the sum of the latest of `batches` up, as a counter carries. Levels are zero between
  // runs.
  void Carry(int64_t batches) {
    const int64_t columns = slice_.columns;
    for (int level = 0;; ++level, batches >>= kBatchBits) {
      levels_.resize(Max<size_t>(levels_.size(), (level + 1) * columns));
      Drain(level == 0 ? values() : &levels_[(level - 1) * columns], &levels_[level * columns]);
      if (batches % kBatch != 0) return;
    }
  }

  void SumByFeature(int slot, int count) {
    const int64_t columns = slice_.columns;
    const auto* divisors = static_cast<const Real*>(args_.source.divisors);
    Real* sums = values();
    std::fill_n(sums, columns, 0);
    for (int i = slot; i < slot + count; ++i) {
      if (const T* later = rows_[i + ahead_]) PrefetchRow(later, columns);
      const T* row = rows_[i];
      if (!row) continue;
      const Real* weights = factors_.data();
      if (args_.weight_dtype == WideDType(args_.dtype)) {
        weights = static_cast<const Real*>(args_.weights) + weight_offsets_[i];
      } else {
        ReadAs(factors_.data(), args_.weights, args_.weight_dtype, weight_offsets_[i], columns);
      }
      const Real share = divisors ? 1 / divisors[sources_[i]] : 1;
      ForVectors<T>(columns, [&](int64_t at, auto n) {
        Store<n>(sums + at, Load<n>(sums + at) + share * Load<n>(weights + at) * Load<n>(row + at));
      });
    }
  }

  // In as few passes over the entries as the registers allow, since a pass that is narrow waits for
  // each addition. Rather than take a pass of its own, a last part of a vector overlaps the rest.
  template <int kSize>
  JAXOPS_INLINE void ReduceColumns(int slot, int count) {
    constexpr int kMostVectors = kSize < kLanes<T> ? 2 : kMode == Mode::kSum ? 8 : 4;
    if constexpr (kSize > 1) {
      if (slice_.columns < kSize) return ReduceColumns<kSize / 2>(slot, count);
    }
    for (int64_t column = 0; column < slice_.columns; column += kMostVectors * kSize) {
      ReduceVectors<kSize, kMostVectors>(slot, count, column);
    }
  }

  template <int kSize, int kVectors>
  JAXOPS_INLINE void ReduceVectors(int slot, int count, int64_t column) {
    if constexpr (kVectors > 1) {
      if (slice_.columns - column <= (kVectors - 1) * kSize) {
        return ReduceVectors<kSize, kVectors - 1>(slot, count, column);
      }
    }
    ReduceBlock<kSize, kVectors>(slot, count, column);
  }

  // Holds `kVectors` results in registers, and prefetches those columns of later rows.
  template <int kSize, int kVectors>
  void ReduceBlock(int slot, int count, int64_t column) {
    const int64_t last = Min(column + (kVectors - 1) * kSize, slice_.columns - kSize);
    using Reals = Vector<Real, kSize>;
    using Numbers = decltype(Reals{} < Reals{});
    const auto load_numbers = [](const int32_t* from) {
      return __builtin_convertvector(Load<kSize>(from), Numbers);
    };
    const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) visit(v, v + 1 < kVectors ? column + v * kSize : last);
    };
    const bool is_min = args_.operation == Operation::kMin;
    Reals results[kVectors] = {};
    Numbers winners[kVectors] = {};
    if constexpr (!kIsSum) {
      const int first = std::find_if(rows_ + slot, rows_ + slot + count, std::identity()) - rows_;
      if (first == slot + count) return;
      each([&](int v, int64_t at) __attribute__((always_inline)) {
        results[v] =
            is_present ? Load<kSize>(&values_[at]) : Mirror(is_min, Load<kSize>(rows_[first] + at));
        if constexpr (kMode == Mode::kExtremumWithWinners) {
          winners[v] = is_present ? load_numbers(&winners_[at]) : Numbers{} + numbers_[first];
        }
      });
    }
    const T* const* later = rows_ + ahead_;
    const bool is_bare = kMode == Mode::kSum && are_plain_;
    for (int i = slot; is_bare && i < slot + count; ++i) {
      PrefetchRow(later[i] + column, kVectors * kSize);
      each([&](int v, int64_t at)
               __attribute__((always_inline)) { results[v] += Load<kSize>(rows_[i] + at); });
    }
    for (int i = slot; !is_bare && i < slot + count; ++i) {
      if (later[i]) PrefetchRow(later[i] + column, kVectors * kSize);
      const T* row = rows_[i];
      if (!row) continue;
      each([&](int v, int64_t at) __attribute__((always_inline)) {
        if constexpr (kMode == Mode::kSum) {
          results[v] += scales_[i] * Load<kSize>(row + at);
        } else if constexpr (kMode == Mode::kMaskedSum) {
          // Selects rather than multiplies: a loser adds nothing even to an infinite cotangent.
          results[v] +=
              load_numbers(masks_[i] + at) == numbers_[i] ? Load<kSize>(row + at) : Reals{};
        } else {
          // NaN beats everything, and of equals the first stays.
          const Reals value = Mirror(is_min, Load<kSize>(row + at));
          const Numbers beats = ~(value <= results[v]) & (results[v] == results[v]);
          results[v] = beats ? value : results[v];
          winners[v] = beats ? Numbers{} + numbers_[i] : winners[v];
        }
      });
    }
    each([&](int v, int64_t at) __attribute__((always_inline)) {
      Store<kSize>(&values_[at], results[v]);
      if constexpr (kMode == Mode::kExtremumWithWinners) {
        Store<kSize>(&winners_[at], __builtin_convertvector(winners[v], Vector<int32_t, kSize>));
      }
    });
  }

  const MapArgs& args_;
  const Grouping& grouping_;
  const Slice slice_;
  const int64_t end_;
  const int ahead_;
  std::vector<Real> values_, factors_, levels_;
  std::vector<int32_t> winners_;

  // The staged places, from `first_` on.
  int64_t first_ = 0, usable_end_ = 0;
  bool has_absent_ = false, are_plain_ = false;
  const T* rows_[kStageSize + kMostAhead];  // none for an absent entry
  int64_t sources_[kStageSize], weight_offsets_[kStageSize];
  Real scales_[kStageSize];
  int32_t numbers_[kStageSize];
  const int32_t* masks_[kStageSize];
};

}  // namespace jaxops::rows::JAXOPS_LEVEL
