// Extrema with ties. Compiled once for each instruction set.
#include <limits>
#include <vector>

#include "rows/cpu/passes.h"

namespace jaxops::rows {

using namespace JAXOPS_LEVEL;

namespace {

constexpr int kBatch = 32;

// Calls `visit(offsets, count)` for each batch of the places, with where each source's row starts.
// `prefetch(offset)` sees them first.
template <typename Prefetch, typename Visit>
JAXOPS_INLINE void ForEachBatch(const Grouping& grouping, int64_t width, int64_t begin, int64_t end,
                                Prefetch prefetch, Visit visit) {
  for (; begin < end; begin += kBatch) {
    int64_t offsets[kBatch];
    int count = 0;
    for (int64_t place = begin; place < Min(begin + kBatch, end); ++place) {
      const int64_t source = grouping.Source(grouping.At(place));
      if (source >= 0) prefetch(offsets[count++] = source * width);
    }
    visit(offsets, count);
  }
}

// A minimum is the maximum of mirrored values.
template <typename T>
class Extremum {
  using Real = Wide<T>;

 public:
  Extremum(const CountedExtremumArgs& args, const Grouping& grouping)
      : args_(args), grouping_(grouping), best_(args.width) {}

  void Run(int64_t row, int64_t begin, int64_t end) {
    const int64_t width = args_.width;
    const T* x = static_cast<const T*>(args_.x);
    const Real sign = args_.is_min ? -1 : 1;
    int32_t* counts = args_.counts + row * width;
    std::ranges::fill(best_, -std::numeric_limits<Real>::infinity());
    std::fill_n(counts, width, 0);
    const auto prefetch = [&](int64_t offset) {
      PrefetchRow(x + offset, Min<int64_t>(width, 256));
    };
    ForEachBatch(grouping_, width, begin, end, prefetch, [&](const int64_t* offsets, int count) {
      ForVectors<T>(width, [&](int64_t i, auto n) {
        const auto before = Load<n>(&best_[i]);
        auto best = before;
        for (int k = 0; k < count; ++k) {
          const auto value = sign * Load<n>(x + offsets[k] + i);
          best = (value > best) | (value != value) ? value : best;
        }
        decltype(best) ties = {};
        for (int k = 0; k < count; ++k) {
          ties = sign * Load<n>(x + offsets[k] + i) == best ? ties + 1 : ties;
        }
        for (int j = 0; j < n; ++j) {
          counts[i + j] = (before[j] == best[j] ? counts[i + j] : 0) + int32_t(ties[j]);
        }
        Store<n>(&best_[i], best);
      });
    });
    T* out = static_cast<T*>(args_.out) + row * width;
    ForVectors<T>(width, [&](int64_t i, auto n) { Store<n>(out + i, sign * Load<n>(&best_[i])); });
  }

 private:
  const CountedExtremumArgs& args_;
  const Grouping& grouping_;
  std::vector<Real> best_;
};

// The sums of the batches are added up in float64.
template <typename T>
class Sum {
  using Real = Wide<T>;

 public:
  Sum(const TiedSumArgs& args, const Grouping& grouping)
      : args_(args), grouping_(grouping), totals_(args.width) {}

  void Run(int64_t row, int64_t begin, int64_t end) {
    const int64_t width = args_.width;
    const T *x = static_cast<const T*>(args_.x), *y = static_cast<const T*>(args_.y) + row * width;
    const Real* values = static_cast<const Real*>(args_.values);
    std::ranges::fill(totals_, 0);
    const auto prefetch = [&](int64_t offset) {
      PrefetchRow(x + offset, Min<int64_t>(width, 256));
      PrefetchRow(values + offset, Min<int64_t>(width, 256));
    };
    ForEachBatch(grouping_, width, begin, end, prefetch, [&](const int64_t* offsets, int count) {
      ForVectors<T>(width, [&](int64_t i, auto n) {
        const auto own = Load<n>(y + i);
        Vector<Real, n> sums = {};
        for (int k = 0; k < count; ++k) {
          const auto value = Load<n>(values + offsets[k] + i);
          sums += Load<n>(x + offsets[k] + i) == own ? value : 0 * value;
        }
        for (int j = 0; j < n; ++j) totals_[i + j] += sums[j];
      });
    });
    std::ranges::copy(totals_, static_cast<Real*>(args_.out) + row * width);
  }

 private:
  const TiedSumArgs& args_;
  const Grouping& grouping_;
  std::vector<double> totals_;
};

}  // namespace

template <>
Status RunAt<kLevel>(const CountedExtremumArgs& args, Workspace workspace,
                     const cpu::Threads& threads) {
  return PassOverTargets<Extremum>(args, args.width, workspace, threads);
}

template <>
Status RunAt<kLevel>(const TiedSumArgs& args, Workspace workspace, const cpu::Threads& threads) {
  return PassOverTargets<Sum>(args, 2 * args.width, workspace, threads);
}

}  // namespace jaxops::rows
