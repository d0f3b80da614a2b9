// Extrema with ties as two tasks of the walk. A lane holds kSize consecutive columns.
#include "cuda/dispatch.cuh"
#include "cuda/vector.cuh"
#include "rows/cuda/engine.h"
#include "rows/cuda/walk.cuh"

namespace jaxops::rows {
namespace {

constexpr int kBatch = kLeastTeamLanes;

// One lane's columns, in any array of the problem.
template <int kSize>
class LaneColumns {
 public:
  // A lane without a column reads the first, and its results are not used.
  __device__ LaneColumns(const TiesProblem& args, const Team& team)
      : args_(args), team_(team), start_(team.has_column ? team.column * kSize : 0) {}

  // An absent entry gets the first row, so that no load needs a test.
  __device__ int64_t OffsetOf(int row) const { return Max(row, 0) * args_.width + start_; }

  template <typename Element>
  __device__ Vector<Element, kSize> Load(const void* array, int row) const {
    return Vector<Element, kSize>::Load(static_cast<const Element*>(array) + OffsetOf(row));
  }

  template <typename Element, typename Value>
  __device__ void Store(void* array, int row, Value value) const {
    const auto element = [&](int i) { return static_cast<Element>(value(i)); };
    Vector<Element, kSize>::Of(element).Store(static_cast<Element*>(array) + OffsetOf(row));
  }

  // Calls `visit(sources)` for each batch of the places. The whole warp must call it.
  template <typename Visit>
  __device__ void ForEachSources(int begin, int end, Visit visit) const {
    ForEachBatch<kBatch>(
        team_, args_.order, args_.source, args_.entries, begin, end,
        [](Found found) { return found.source; },
        [&](int own, int first) {
          int sources[kBatch];
          Each<kBatch>([&](int k) { sources[k] = team_.From(first + k, own); });
          visit(sources);
        });
  }

 private:
  const TiesProblem& args_;
  const Team team_;
  const int64_t start_;
};

// A minimum is the maximum of mirrored values.
template <typename T, int kSize>
class ExtremumTask {
  using Real = Wide<T>;

 public:
  using Args = CountedExtremumArgs;
  static constexpr int kBlocksPerMultiprocessor = 3;

  struct Partial {
    Real values[kSize];
    int32_t counts[kSize];

    __device__ static Partial Empty() {
      Partial empty = {};
      Each<kSize>([&](int i) { empty.values[i] = Lowest<T>(); });
      return empty;
    }

    __device__ void Challenge(int i, Real value, int32_t count) {
      const Real best = MaxOrNaN(values[i], value);
      counts[i] = (values[i] == best ? counts[i] : 0) + (value == best ? count : 0);
      values[i] = best;
    }

    __device__ void Append(const Partial& later) {
      Each<kSize>([&](int i) { Challenge(i, later.values[i], later.counts[i]); });
    }
  };

  __device__ ExtremumTask(const Args& args, const Team& team)
      : args_(args), columns_(args, team), sign_(args.is_min ? -1 : 1) {}

  __device__ Partial Reduce(int /*row*/, int begin, int end) const {
    Partial partial = Partial::Empty();
    columns_.ForEachSources(begin, end, [&](const int (&sources)[kBatch]) {
      Vector<T, kSize> rows[kBatch];
      Each<kBatch>([&](int k) { rows[k] = columns_.template Load<T>(args_.x, sources[k]); });
      Each<kBatch>([&](int k) {
        const bool is_present = sources[k] >= 0;
        Each<kSize>([&](int i) {
          const Real value = sign_ * static_cast<Real>(rows[k][i]);
          partial.Challenge(i, is_present ? value : Lowest<T>(), is_present);
        });
      });
    });
    return partial;
  }

  __device__ void Finish(int row, const Partial& partial) const {
    columns_.template Store<T>(args_.out, row, [&](int i) { return sign_ * partial.values[i]; });
    columns_.template Store<int32_t>(args_.counts, row, [&](int i) { return partial.counts[i]; });
  }

  __device__ static void ClearUnused(const Args&, int, int) {}

 private:
  const Args& args_;
  const LaneColumns<kSize> columns_;
  const Real sign_;
};

template <typename T, int kSize>
class SumTask {
  using Real = Wide<T>;
  using Values = Vector<Real, kSize>;
  static_assert(kBatch * kSize <= 32, "a batch's ties are the bits of one word");

 public:
  using Args = TiedSumArgs;
  static constexpr int kBlocksPerMultiprocessor = sizeof(T) == 2 ? 2 : 3;

  struct Partial {
    Real values[kSize];

    __device__ static Partial Empty() { return {}; }
    __device__ void Append(const Partial& later) {
      Each<kSize>([&](int i) { values[i] += later.values[i]; });
    }
  };

  __device__ SumTask(const Args& args, const Team& team)
      : args_(args), columns_(args, team), reads_all_(!*args.are_finite) {}

  __device__ Partial Reduce(int row, int begin, int end) const {
    const auto own = columns_.template Load<T>(args_.y, row);
    Partial partial = Partial::Empty();
    columns_.ForEachSources(begin, end, [&](const int (&sources)[kBatch]) {
      const uint32_t ties = FindTies(sources, own);
      const auto ties_of = [&](int k) { return ties >> k * kSize & ((1u << kSize) - 1); };
      Values values[kBatch];
      Each<kBatch>([&](int k) {
        values[k] = LoadValues(sources[k] >= 0 && (reads_all_ || ties_of(k)), sources[k]);
      });
      Each<kBatch>([&](int k) {
        Each<kSize>([&](int i) {
          partial.values[i] += (ties_of(k) >> i & 1 ? Real{1} : Real{0}) * values[k][i];
        });
      });
    });
    return partial;
  }

  __device__ void Finish(int row, const Partial& partial) const {
    columns_.template Store<Real>(args_.out, row, [&](int i) { return partial.values[i]; });
  }

  __device__ static void ClearUnused(const Args&, int, int) {}

 private:
  // Bit k * kSize + i says whether element i of source k equals that of `own`.
  __device__ uint32_t FindTies(const int (&sources)[kBatch], const Vector<T, kSize>& own) const {
    Vector<T, kSize> rows[kBatch];
    Each<kBatch>([&](int k) { rows[k] = columns_.template Load<T>(args_.x, sources[k]); });
    uint32_t ties = 0;
    Each<kBatch>([&](int k) {
      Each<kSize>([&](int i) {
        const bool is_tied = static_cast<Real>(rows[k][i]) == static_cast<Real>(own[i]);
        ties |= uint32_t{is_tied} << (k * kSize + i);
      });
    });
    return ties;
  }

  // Zeros, unless they are wanted.
  __device__ Values LoadValues(bool is_wanted, int source) const {
    const Real* from = static_cast<const Real*>(args_.values) + columns_.OffsetOf(source);
    if constexpr (sizeof(Values) == sizeof(uint4)) {
      return {{LoadOrZero(is_wanted, from)}};
    } else {
      return is_wanted ? Values::Load(from) : Values{};
    }
  }

  const Args& args_;
  const LaneColumns<kSize> columns_;
  const bool reads_all_;
};

template <template <typename, int> typename Task, typename Args>
Status WalkTies(const Args& args, bool are_aligned, Workspace workspace, cudaStream_t stream) {
  return DispatchDType(args.dtype, [&]<typename T>(T) {
    if constexpr (kIsFloat<T>) {
      constexpr int kSize = kMaxAccessBytes / sizeof(Wide<T>);
      const bool has_vectors = are_aligned && args.width % kSize == 0;
      auto* launch = has_vectors ? LaunchWalk<Task<T, kSize>> : LaunchWalk<Task<T, 1>>;
      return launch(args, args.entries, args.width / (has_vectors ? kSize : 1), 1, workspace,
                    stream);
    } else {
      return Status::Error("this needs a floating dtype");
    }
  });
}

}  // namespace

Status Run(const CountedExtremumArgs& args, Workspace workspace, cudaStream_t stream) {
  const bool are_aligned = AreAligned({args.x, args.out, args.counts});
  return WalkTies<ExtremumTask>(args, are_aligned, workspace, stream);
}

Status Run(const TiedSumArgs& args, Workspace workspace, cudaStream_t stream) {
  const bool are_aligned = AreAligned({args.x, args.y, args.values, args.out});
  return WalkTies<SumTask>(args, are_aligned, workspace, stream);
}

}  // namespace jaxops::rows
