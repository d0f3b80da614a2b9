// Attention over edges as two tasks of the walk. A head takes a power of two of lanes, and each
// lane up to 16 bytes of its query, keys and values.
#include <bit>

#include "cuda/dispatch.cuh"
#include "cuda/vector.cuh"
#include "rows/cuda/engine.h"
#include "rows/cuda/walk.cuh"

namespace jaxops::rows {
namespace {

template <typename Problem>
struct WithHeadLanes : Problem {
  int head_bits;
};

// The quick one errs by about an ulp of its argument, as the logit already does.
__device__ inline float Exp(float x) { return __expf(x); }
__device__ inline double Exp(double x) { return exp(x); }

template <typename Real>
__device__ Real ShiftOf(Real largest) {
  return largest == Lowest<Real>() ? 0 : largest;
}

// One lane's part of a head. Without `kHasVectors`, it may lie anywhere and be cut short. With
// `kHasKeys`, there may be keys.
template <typename T, bool kHasVectors, bool kHasKeys>
class HeadLane {
 public:
  using Real = Wide<T>;
  static constexpr int kSize = kMaxAccessBytes / sizeof(T);
  using Part = Vector<T, kSize>;
  static constexpr int kBatch = kHasKeys ? 4 : 8;

  __device__ HeadLane(const AttentionProblem& args, int head_bits, const Team& team)
      : args_(args),
        team_(team),
        lanes_(1 << head_bits),
        head_(team.has_column ? team.column >> head_bits : 0),
        start_(team.has_column ? (team.lane & (lanes_ - 1)) * kSize : kWarpSize * kSize) {}

  __device__ bool is_first() const { return start_ == 0; }

  // In an array of `width` elements a head. A row's elements fit in 32 bits.
  __device__ uint64_t HeadOf(int row, unsigned width = 1, unsigned start = 0) const {
    return uint64_t{unsigned(row)} * (unsigned(args_.heads) * width) + (head_ * width + start);
  }

  // Zeros for a negative row, and past `width`.
  template <typename Element = T>
  __device__ Vector<Element, kSize> Load(const void* array, int width, int row) const {
    const Element* from = static_cast<const Element*>(array) + HeadOf(row, width, start_);
    Vector<Element, kSize> part;
    if constexpr (kHasVectors) {
      Each<part.kWords>([&](int i) {
        part.words[i] =
            LoadOrZero(row >= 0 && start_ < width, reinterpret_cast<const uint4*>(from) + i);
      });
      return part;
    }
    return part.Of([&](int i) { return row >= 0 && start_ + i < width ? from[i] : Element{}; });
  }

  template <typename Element, typename Value>
  __device__ void Store(void* array, int width, int row, Value value) const {
    Element* to = static_cast<Element*>(array) + HeadOf(row, width, start_);
    const auto element = [&](int i) { return static_cast<Element>(value(i)); };
    if constexpr (kHasVectors) {
      if (start_ < width) Vector<Element, kSize>::Of(element).Store(to);
    } else {
      Each<kSize>([&](int i) {
        if (start_ + i < width) to[i] = element(i);
      });
    }
  }

  template <typename Other>
  __device__ static Real Dot(const Part& x, const Other& y) {
    Real sum = 0;
    Each<kSize>([&](int i) { sum = fma(static_cast<Real>(x[i]), static_cast<Real>(y[i]), sum); });
    return sum;
  }

  // Every lane of a head gets the same bits. The whole warp must call it.
  template <int kCount>
  __device__ void SumOverHead(Real (&values)[kCount]) const {
#pragma unroll 1
    for (int distance = lanes_ / 2; distance > 0; distance /= 2) {
      Each<kCount>([&](int k) { values[k] += __shfl_xor_sync(kAllLanes, values[k], distance); });
    }
  }

  // Both passes get their logits here, so that they agree to the bit.
  struct Edges {
    Part keys[kBatch], values[kBatch];
    Real logits[kBatch];  // -inf for an absent entry
    bool is_present[kBatch];
  };

  __device__ Edges LoadEdges(const Part& query, Found own, int first) const {
    Edges edges;
    Real biases[kBatch] = {}, products[kBatch] = {};
    Each<kBatch>([&](int k) {
      const int source = team_.From(first + k, own.source);
      edges.is_present[k] = source >= 0;
      if constexpr (kHasKeys) edges.keys[k] = Load(args_.key, args_.key_width, source);
      edges.values[k] = Load(args_.value, args_.value_width, source);
    });
    if (const auto* bias = static_cast<const Real*>(args_.bias)) {
      Each<kBatch>([&](int k) {
        biases[k] = __ldg(bias + HeadOf(team_.From(first + k, Max(own.entry, 0))));
      });
    }
    if constexpr (kHasKeys) {
      Each<kBatch>([&](int k) { products[k] = Dot(query, edges.keys[k]); });
      if (args_.key) SumOverHead(products);
    }
    Each<kBatch>([&](int k) {
      const Real logit = fma(products[k], static_cast<Real>(args_.scale), biases[k]);
      edges.logits[k] = edges.is_present[k] ? logit : Lowest<Real>();
    });
    return edges;
  }

 private:
  const AttentionProblem& args_;
  const Team team_;
  const int lanes_, head_, start_;
};

// Sums of powers, which are rescaled whenever a larger logit comes.
template <typename Real, int kSize>
struct PartialSoftmax {
  Real values[kSize];
  Real largest;
  Real total;

  __device__ static PartialSoftmax Empty() { return {.largest = Lowest<Real>()}; }

  // Returns the shift for `logit` and those before it. A NaN is passed over, and its power is NaN.
  __device__ Real MakeRoomFor(Real logit) {
    const Real before = largest, shift = ShiftOf(largest = fmax(largest, logit));
    const Real factor = Exp(before - shift);
    total *= factor;
    Each<kSize>([&](int i) { values[i] *= factor; });
    return shift;
  }

  __device__ void Append(const PartialSoftmax& later) {
    const Real factor = Exp(later.largest - MakeRoomFor(later.largest));
    total += factor * later.total;
    Each<kSize>([&](int i) { values[i] += factor * later.values[i]; });
  }
};

template <typename T, bool kHasVectors, bool kHasKeys>
class ForwardTask {
  using Head = HeadLane<T, kHasVectors, kHasKeys>;
  using Real = Wide<T>;
  static constexpr int kBatch = Head::kBatch;

 public:
  using Args = WithHeadLanes<AttentionArgs>;
  using Partial = PartialSoftmax<Real, Head::kSize>;
  static constexpr int kBlocksPerMultiprocessor = sizeof(T) == 4 ? 3 : 2;

  __device__ ForwardTask(const Args& args, const Team& team)
      : args_(args), team_(team), head_(args, args.head_bits, team) {}

  __device__ Partial Reduce(int row, int begin, int end) const {
    const auto query = head_.Load(args_.query, args_.key_width, row);
    Partial partial = Partial::Empty();
    const auto add_batch = [&](Found own, int first) {
      const auto edges = head_.LoadEdges(query, own, first);
      Real largest = Lowest<Real>();
      Each<kBatch>([&](int k) { largest = fmax(largest, edges.logits[k]); });
      const Real shift = partial.MakeRoomFor(largest);
      Each<kBatch>([&](int k) {
        const Real power = Exp(edges.logits[k] - shift);
        partial.total += power;
        Each<Head::kSize>(
            [&](int i) { partial.values[i] += power * static_cast<Real>(edges.values[k][i]); });
      });
    };
    ForEachBatch<kBatch>(
        team_, args_.order, args_.source, args_.entries, begin, end,
        [](Found found) { return found; }, add_batch);
    return partial;
  }

  __device__ void Finish(int row, const Partial& partial) const {
    const Real total = partial.total;
    const auto value = [&](int i) {
      return DivideByCount(partial.values[i], total == 0 ? 1 : total);
    };
    if (sizeof(T) < sizeof(Real) && args_.out_is_wide) {
      head_.template Store<Real>(args_.out, args_.value_width, row, value);
    } else {
      head_.template Store<T>(args_.out, args_.value_width, row, value);
    }
    if (head_.is_first()) {
      static_cast<Normalizer<Real>*>(args_.normalizers)[head_.HeadOf(row)] = {
          ShiftOf(partial.largest), total};
    }
  }

  __device__ static void ClearUnused(const Args&, int, int) {}

 private:
  const Args& args_;
  const Team team_;
  const Head head_;
};

template <typename T, bool kHasVectors, bool kHasKeys>
class BackwardTask {
  using Head = HeadLane<T, kHasVectors, kHasKeys>;
  using Real = Wide<T>;
  static constexpr int kBatch = Head::kBatch;

 public:
  using Args = WithHeadLanes<AttentionGradientArgs>;
  static constexpr int kBlocksPerMultiprocessor = sizeof(T) == 4 ? 3 : 2;

  // Of the query's gradient.
  struct Partial {
    Real values[Head::kSize];

    __device__ static Partial Empty() { return {}; }
    __device__ void Append(const Partial& later) {
      Each<Head::kSize>([&](int i) { values[i] += later.values[i]; });
    }
  };

  __device__ BackwardTask(const Args& args, const Team& team)
      : args_(args), team_(team), head_(args, args.head_bits, team) {}

  __device__ Partial Reduce(int row, int begin, int end) const {
    const auto query = head_.Load(args_.query, args_.key_width, row);
    const auto cotangent = head_.Load(args_.cotangent, args_.value_width, row);
    const auto [shift, total] =
        static_cast<const Normalizer<Real>*>(args_.normalizers)[head_.HeadOf(row)];
    Real mean[] = {
        Head::Dot(cotangent, head_.template Load<Real>(args_.out, args_.value_width, row))};
    head_.SumOverHead(mean);
    const Real own_shift = shift, share = DivideByCount<Real>(1, total == 0 ? 1 : total);

    Partial partial = Partial::Empty();
    const auto add_batch = [&](Found own, int first) {
      const auto edges = head_.LoadEdges(query, own, first);
      Real pulls[kBatch];
      Each<kBatch>([&](int k) { pulls[k] = Head::Dot(cotangent, edges.values[k]); });
      head_.SumOverHead(pulls);
      Each<kBatch>([&](int k) {
        const Real weight = edges.is_present[k] ? Exp(edges.logits[k] - own_shift) * share : 0;
        const Real slope = weight == 0 ? 0 : weight * (pulls[k] - mean[0]);
        const Real scaled = slope * static_cast<Real>(args_.scale);
        if constexpr (kHasKeys)
          Each<Head::kSize>(
              [&](int i) { partial.values[i] += scaled * static_cast<Real>(edges.keys[k][i]); });
        const int entry = team_.From(first + k, own.entry);
        if (entry >= 0 && head_.is_first())
          Write(args_, head_.HeadOf(entry), weight, slope, scaled);
      });
    };
    ForEachBatch<kBatch>(
        team_, args_.order, args_.source, args_.entries, begin, end,
        [](Found found) { return found; }, add_batch);
    return partial;
  }

  __device__ void Finish(int row, const Partial& partial) const {
    head_.template Store<T>(args_.query_gradient, args_.key_width, row,
                            [&](int i) { return partial.values[i]; });
  }

  __device__ static void ClearUnused(const Args& args, int begin, int end) {
    for (int64_t place = begin + GlobalThread(); place < end; place += gridDim.x * blockDim.x) {
      const int64_t entry = args.order.At(place, args.entries).entry;
      for (int head = 0; entry >= 0 && head < args.heads; ++head) {
        Write(args, entry * args.heads + head, 0, 0, 0);
      }
    }
  }

 private:
  __device__ static void Write(const Args& args, int64_t at, Real weight, Real slope, Real scaled) {
    static_cast<Real*>(args.weights)[at] = weight;
    if (args.product_gradient) static_cast<Real*>(args.product_gradient)[at] = scaled;
    if (args.bias_gradient) static_cast<Real*>(args.bias_gradient)[at] = slope;
  }

  const Args& args_;
  const Team team_;
  const Head head_;
};

template <template <typename, bool, bool> typename Task, typename Problem>
Status Attend(const Problem& problem, bool are_aligned, Workspace workspace, cudaStream_t stream) {
  return DispatchDType(problem.dtype, [&]<typename T>(T) {
    if constexpr (kIsFloat<T>) {
      constexpr int kSize = kMaxAccessBytes / sizeof(T);
      const int64_t parts = CeilDiv(Max(problem.key_width, problem.value_width), kSize);
      if (parts > kWarpSize) return Status::Error("a head takes more than 512 bytes");
      if (problem.heads >= 1 << 23) return Status::Error("there are 2^23 heads or more");
      const WithHeadLanes<Problem> args = {problem,
                                           static_cast<int>(std::bit_width<unsigned>(parts - 1))};
      const bool has_vectors = are_aligned && AreAligned({args.query, args.key, args.value}) &&
                               (args.key_width | args.value_width) % kSize == 0;
      auto* launch = !has_vectors ? LaunchWalk<Task<T, false, true>>
                     : args.key   ? LaunchWalk<Task<T, true, true>>
                                  : LaunchWalk<Task<T, true, false>>;
      return launch(args, args.entries, args.heads << args.head_bits, 1 << args.head_bits,
                    workspace, stream);
    } else {
      return Status::Error("this needs a floating dtype");
    }
  });
}

}  // namespace

Status Run(const AttentionArgs& args, Workspace workspace, cudaStream_t stream) {
  return Attend<ForwardTask>(args, AreAligned({args.out}), workspace, stream);
}

Status Run(const AttentionGradientArgs& args, Workspace workspace, cudaStream_t stream) {
  const bool are_aligned = AreAligned({args.out, args.cotangent, args.query_gradient});
  return Attend<BackwardTask>(args, are_aligned, workspace, stream);
}

}  // namespace jaxops::rows
