// Attention over edges. A task owns whole targets, and takes their entries in batches whose sums it
// adds up in float64. Compiled once for each instruction set.
#include <cmath>
#include <vector>

#include "rows/cpu/passes.h"
#include "rows/cpu/products.h"

namespace jaxops::rows {

using namespace JAXOPS_LEVEL;

namespace {

constexpr int kBatch = 64;

template <typename Real>
constexpr Real kLowest = -std::numeric_limits<Real>::infinity();

// The present entries of a batch, and their logits.
template <typename T>
class Edges {
  using Real = Wide<T>;

 public:
  Edges(const AttentionProblem& args, const Grouping& grouping)
      : args_(args), grouping_(grouping), logits_(kBatch * args.heads) {}

  int count = 0;
  int64_t entries[kBatch];

  Real logit(int i, int64_t head) const { return logits_[i * args_.heads + head]; }
  const T* key(int i, int64_t head) const {
    return static_cast<const T*>(args_.key) + (sources_[i] * args_.heads + head) * args_.key_width;
  }
  const T* value(int i, int64_t head) const {
    return static_cast<const T*>(args_.value) +
           (sources_[i] * args_.heads + head) * args_.value_width;
  }

  // Both passes get their logits here, so that they agree to the bit.
  __attribute__((noinline)) void Load(int64_t row, int64_t begin, int64_t end) {
    const int64_t heads = args_.heads, width = args_.key_width;
    count = 0;
    for (int64_t place = begin; place < Min(begin + kBatch, end); ++place) {
      const Order::Item item = grouping_.At(place);
      entries[count] = item.entry, sources_[count] = grouping_.Source(item);
      if (sources_[count] < 0) continue;
      PrefetchRow(key(count, 0), Min<int64_t>(heads * width, 256));
      PrefetchRow(value(count++, 0), Min<int64_t>(heads * args_.value_width, 256));
    }
    const T* query = static_cast<const T*>(args_.query) + row * heads * width;
    const auto* bias = static_cast<const Real*>(args_.bias);
    for (int i = 0; i < count; ++i) {
      for (int64_t head = 0; head < heads; ++head) {
        logits_[i * heads + head] =
            Real(args_.scale) * Dot(query + head * width, key(i, head), width) +
            (bias ? bias[entries[i] * heads + head] : 0);
      }
    }
  }

 private:
  const AttentionProblem& args_;
  const Grouping& grouping_;
  int64_t sources_[kBatch];
  std::vector<Real> logits_;
};

template <typename T>
class Forward {
  using Real = Wide<T>;

 public:
  Forward(const AttentionArgs& args, const Grouping& grouping)
      : args_(args),
        edges_(args, grouping),
        largest_(args.heads),
        sums_(args.value_width),
        totals_(args.heads),
        values_(args.heads * args.value_width) {}

  void Run(int64_t row, int64_t begin, int64_t end) {
    const int64_t heads = args_.heads, width = args_.value_width;
    std::ranges::fill(largest_, kLowest<Real>);
    std::ranges::fill(totals_, 0), std::ranges::fill(values_, 0);
    for (; begin < end; begin += kBatch) {
      edges_.Load(row, begin, end);
      for (int64_t head = 0; head < heads; ++head) AddBatch(head);
    }
    for (int64_t head = 0, at = row * heads; head < heads; ++head, ++at) {
      const double total = totals_[head], share = total == 0 ? 0 : 1 / total;
      static_cast<Normalizer<Real>*>(args_.normalizers)[at] = {Shift(head), Real(total)};
      for (int64_t i = 0; i < width; ++i) sums_[i] = values_[head * width + i] * share;
      if (args_.out_is_wide) {
        Convert(static_cast<Real*>(args_.out) + at * width, sums_.data(), width);
      } else {
        Convert(static_cast<T*>(args_.out) + at * width, sums_.data(), width);
      }
    }
  }

 private:
  Real Shift(int64_t head) const { return largest_[head] == kLowest<Real> ? 0 : largest_[head]; }

  // A NaN is never the largest logit, and its power is NaN.
  void AddBatch(int64_t head) {
    const int64_t width = args_.value_width;
    const Real before = largest_[head];
    for (int i = 0; i < edges_.count; ++i)
      largest_[head] = Max(largest_[head], edges_.logit(i, head));
    const Real shift = Shift(head);
    const double factor = before == kLowest<Real> ? 0 : std::exp(double{before} - shift);
    totals_[head] *= factor;
    std::ranges::fill(sums_, 0);
    for (int i = 0; i < edges_.count; ++i) {
      const Real power = std::exp(edges_.logit(i, head) - shift);
      totals_[head] += power;
      AddScaled(sums_.data(), power, edges_.value(i, head), width);
    }
    double* values = &values_[head * width];
    for (int64_t i = 0; i < width; ++i) values[i] = values[i] * factor + sums_[i];
  }

  const AttentionArgs& args_;
  Edges<T> edges_;
  std::vector<Real> largest_, sums_;
  std::vector<double> totals_, values_;
};

template <typename T>
class Backward {
  using Real = Wide<T>;

 public:
  Backward(const AttentionGradientArgs& args, const Grouping& grouping)
      : args_(args),
        edges_(args, grouping),
        sums_(args.heads * args.key_width),
        totals_(sums_.size()) {}

  void Run(int64_t row, int64_t begin, int64_t end) {
    std::ranges::fill(totals_, 0);
    for (; begin < end; begin += kBatch) {
      edges_.Load(row, begin, end);
      std::ranges::fill(sums_, 0);
      for (int64_t head = 0; head < args_.heads; ++head) AddBatch(row, head);
      for (size_t i = 0; i < sums_.size(); ++i) totals_[i] += sums_[i];
    }
    std::ranges::copy(totals_, sums_.begin());
    Convert(static_cast<T*>(args_.query_gradient) + row * sums_.size(), sums_.data(), sums_.size());
  }

 private:
  void AddBatch(int64_t row, int64_t head) {
    const int64_t width = args_.value_width, at = row * args_.heads + head;
    const auto [shift, total] = static_cast<const Normalizer<Real>*>(args_.normalizers)[at];
    const T* cotangent = static_cast<const T*>(args_.cotangent) + at * width;
    const Real mean = Dot(cotangent, static_cast<const Real*>(args_.out) + at * width, width);
    for (int i = 0; i < edges_.count; ++i) {
      const Real weight = total == 0 ? 0 : std::exp(edges_.logit(i, head) - shift) / total;
      const Real pull = Dot(cotangent, edges_.value(i, head), width);
      const Real slope = weight == 0 ? 0 : weight * (pull - mean),
                 scaled = slope * Real(args_.scale);
      AddScaled(sums_.data() + head * args_.key_width, scaled, edges_.key(i, head),
                args_.key_width);
      const int64_t own = edges_.entries[i] * args_.heads + head;
      static_cast<Real*>(args_.weights)[own] = weight;
      if (args_.product_gradient) static_cast<Real*>(args_.product_gradient)[own] = scaled;
      if (args_.bias_gradient) static_cast<Real*>(args_.bias_gradient)[own] = slope;
    }
  }

  const AttentionGradientArgs& args_;
  Edges<T> edges_;
  std::vector<Real> sums_;
  std::vector<double> totals_;
};

template <template <typename> typename Pass, typename Args>
Status Attend(const Args& args, Workspace workspace, const cpu::Threads& threads) {
  const int64_t row_size = args.heads * (args.key_width + args.value_width);
  return PassOverTargets<Pass>(args, row_size, workspace, threads);
}

}  // namespace

template <>
Status RunAt<kLevel>(const AttentionArgs& args, Workspace workspace, const cpu::Threads& threads) {
  return Attend<Forward>(args, workspace, threads);
}

template <>
Status RunAt<kLevel>(const AttentionGradientArgs& args, Workspace workspace,
                     const cpu::Threads& threads) {
  for (void* array : {args.weights, args.product_gradient, args.bias_gradient}) {
    if (array) std::memset(array, 0, args.entries * args.heads * ByteWidth(WideDType(args.dtype)));
  }
  return Attend<Backward>(args, workspace, threads);
}

}  // namespace jaxops::rows
