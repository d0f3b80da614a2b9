// A map's reduction as a task of the walk. Each lane reads its own weights, so they may vary in a
// row.
#pragma once

#include "rows/cuda/kernels.h"
#include "rows/cuda/partials.cuh"
#include "rows/cuda/walk.cuh"

namespace jaxops::rows {

// What a lane reads of an entry, besides its source row.
enum class Factor { kNone, kWeight, kFeatureWeights, kWinners };

struct RowMapArgs : MapArgs {
  FastDivisor outer_of_element;
  FastDivisor head_of_element;
};

template <typename PartialResult, Factor kFactor>
class MapTask {
  using T = typename PartialResult::Element;
  static constexpr int kSize = PartialResult::kSize;
  // Half as many where each has a second vector.
  static constexpr int kBatch = kSize > 1 && kFactor > Factor::kWeight ? 4 : 8;

 public:
  using Args = RowMapArgs;
  using Partial = PartialResult;
  static constexpr int kBlocksPerMultiprocessor = kSize > 4 ? 2 : 3;

  __device__ MapTask(const Args& args, const Team& team) : args_(args), team_(team) {
    // A lane without a column reads the first, and its results are not used.
    const Shape& shape = args.shape;
    const int64_t element = team.has_column ? team.column * kSize : 0;
    const int64_t outer = shape.outer > 1 ? args.outer_of_element.Divide(element) : 0;
    const int64_t before = outer * shape.row_size(), in_row = element - before;
    lane_ = {
        .source_offset = before * args.source.example_rows + in_row,
        .target_offset = before * args.target.example_rows + in_row,
        .weight_offset = args.head_of_element.Divide(in_row) +
                         (args.weights_vary_by_outer ? outer * shape.entries * shape.heads : 0)};
  }

  __device__ Partial Reduce(int row, int begin, int end) const {
    Partial partial = Partial::Empty();
    ForEachBatch<kBatch>(
        team_, args_.order, args_.source, args_.shape.entries, begin, end,
        [&](Found found) { return Prepare(found); },
        [&](const Own& own, int first) { AddBatch(row, own, first, partial); });
    return partial;
  }

  __device__ void Finish(int row, const Partial& partial) const {
    rows::Finish(args_, lane_, row, partial);
  }

  __device__ static void ClearUnused(const Args&, int, int) {}

 private:
  // The entry that this lane resolved. An absent one reads the first row and the first weights, so
  // that no load needs a test.
  struct Own {
    int64_t offset;
    unsigned entry;
    uint32_t flags;
    int32_t number;
    Wide<T> divisor;
  };

  __device__ Own Prepare(Found found) const {
    const int source = Max(found.source, 0), entry = Max(found.entry, 0);
    const auto* divisors = static_cast<const Wide<T>*>(args_.source.divisors);
    return {args_.source.Locate(source), unsigned(entry), FlagsOfSource(args_, found.source),
            args_.shape.WithinExample(entry), divisors ? divisors[source] : 1};
  }

  __device__ void AddBatch(int row, const Own& own, int first, Partial& partial) const {
    const auto offset = [&](int k) {
      return team_.From(first + k, own.offset) + lane_.source_offset;
    };
    const auto weight_offset = [&](int k) {
      return uint64_t{team_.From(first + k, own.entry)} * unsigned(args_.shape.heads) +
             lane_.weight_offset;
    };
    const auto number = [&](int k) { return team_.From(first + k, own.number); };
    Vector<T, kSize> rows[kBatch];
    Each<kBatch>([&](int k) {
      rows[k] = Vector<T, kSize>::Load(static_cast<const T*>(args_.x) + offset(k));
    });
    const auto add = [&](int k, int32_t number, auto weigh) {
      partial.Add(args_, team_.From(first + k, own.flags), number,
                  [&](int i) { return weigh(i, static_cast<Wide<T>>(rows[k][i])); });
    };

    if constexpr (kFactor == Factor::kNone) {
      Each<kBatch>([&](int k) {
        add(k, Partial::kHasWinners ? number(k) : 0, [](int, Wide<T> value) { return value; });
      });
    } else if constexpr (kFactor == Factor::kWinners) {
      Vector<int32_t, kSize> winners[kBatch];
      const int32_t* of_row = args_.target.winners + args_.target.Locate(row) + lane_.target_offset;
      Each<kBatch>([&](int k) {
        const int32_t* of_source = args_.source.winners + offset(k);
        winners[k] = Vector<int32_t, kSize>::Load(args_.source.winners ? of_source : of_row);
      });
      Each<kBatch>([&](int k) {
        const int32_t own_number = number(k);
        add(k, 0, [&](int i, Wide<T> value) { return winners[k][i] == own_number ? value : 0; });
      });
    } else {
      constexpr int kWeights = kFactor == Factor::kFeatureWeights ? kSize : 1;
      Wide<T> weights[kBatch][kWeights];
      LoadWeights(weight_offset, weights);
      if constexpr (kIsFloat<T>) {
        if (args_.source.divisors) {
          Each<kBatch>([&](int k) {
            const Wide<T> count = team_.From(first + k, own.divisor);
            Each<kWeights>([&](int i) { weights[k][i] = DivideByCount(weights[k][i], count); });
          });
        }
      }
      Each<kBatch>([&](int k) {
        add(k, 0, [&](int i, Wide<T> value) { return weights[k][i % kWeights] * value; });
      });
    }
  }

  template <typename Offset, int kWeights>
  __device__ void LoadWeights(Offset offset, Wide<T> (&weights)[kBatch][kWeights]) const {
    const auto load = [&]<typename Stored>(Stored) {
      Vector<Stored, kWeights> stored[kBatch];
      Each<kBatch>([&](int k) {
        stored[k] = stored[k].Load(static_cast<const Stored*>(args_.weights) + offset(k));
      });
      Each<kBatch>([&](int k) {
        Each<kWeights>([&](int i) { weights[k][i] = static_cast<Wide<Stored>>(stored[k][i]); });
      });
    };
    if constexpr (kFactor == Factor::kWeight) {
      if (args_.weights) return load(Wide<T>{});
      Each<kBatch>([&](int k) { weights[k][0] = 1; });
    } else {
      if (args_.weight_dtype == DType::kFloat32) return load(float{});
      if (args_.weight_dtype == DType::kBFloat16) return load(__nv_bfloat16{});
      if (args_.weight_dtype == DType::kFloat16) return load(__half{});
      load(double{});
    }
  }

  const Args& args_;
  const Team team_;
  Lane lane_;
};

template <typename T, int kSize>
Status LaunchByRows(const MapArgs& map, Workspace workspace, cudaStream_t stream) {
  const Shape& shape = map.shape;
  const RowMapArgs args = {map, FastDivisor(shape.row_size()), FastDivisor(shape.width)};
  const auto launch = [&]<typename Task>(std::type_identity<Task>) {
    return LaunchWalk<Task>(args, shape.entries, shape.outer * shape.row_size() / kSize, 1,
                            workspace, stream);
  };
  using Sum = PartialSum<T, kSize>;
  const bool is_masked = args.source.winners || args.target.winners;
  if (!kIsFloat<T> && (is_masked || args.out_winners)) {
    return Status::Error("integers have no derivatives");
  }
  if (args.operation == Operation::kMax || args.operation == Operation::kMin) {
    using Extremum = PartialExtremum<T, kSize, kIsFloat<T>>;
    return launch(std::type_identity<MapTask<Extremum, Factor::kNone>>{});
  }
  if constexpr (kIsFloat<T>) {
    if (is_masked) return launch(std::type_identity<MapTask<Sum, Factor::kWinners>>{});
    if (args.HasFeatureWeights()) {
      return launch(std::type_identity<MapTask<Sum, Factor::kFeatureWeights>>{});
    }
  }
  return launch(std::type_identity<MapTask<Sum, Factor::kWeight>>{});
}

template <typename T>
Status ReduceByRows(const MapArgs& args, Workspace workspace, cudaStream_t stream) {
  constexpr int kLongest = kMaxAccessBytes / sizeof(T);
  // A vector lies within one head, unless it has a weight for each element.
  const bool is_by_feature = args.HasFeatureWeights();
  const int64_t run = args.weights && !is_by_feature ? args.shape.width : args.shape.row_size();
  const bool has_vectors =
      run % kLongest == 0 && AreAligned({args.x, args.out, args.source.winners, args.target.winners,
                                         args.out_winners, is_by_feature ? args.weights : nullptr});
  return (has_vectors ? LaunchByRows<T, kLongest> : LaunchByRows<T, 1>)(args, workspace, stream);
}

}  // namespace jaxops::rows
