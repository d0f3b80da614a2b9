// A row-sparse optimizer's step: one sort, then a kernel that sums each row's gradient and updates
// the row and its state. A group of lanes has a whole row, which row-wise Adagrad needs.
#include <bit>

#include "cuda/dispatch.cuh"
#include "rows/cuda/grouping.h"
#include "rows/cuda/row_sums.cuh"
#include "rows/optimizer_rules.h"
#include "rows/random_rounding.h"

namespace jaxops::rows {
namespace {

// Few, so that a warp with long rows holds up few others.
constexpr int kThreads = 128;

// One group's lanes.
struct Group {
  int lanes, lane;

  template <typename Real>
  __device__ Real Sum(Real value) const {
    const unsigned mask = kAllLanes >> (kWarpSize - lanes) << (threadIdx.x % kWarpSize - lane);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(mask, value, distance);
    }
    return value;
  }
};

template <typename T>
using RoundingOf = RandomRounding<std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16>;

template <typename T, int kSize>
__device__ void UpdateRow(const StepArgs& args, const SortedEntries& sorted, Group group, int row,
                          int begin, int end, const RoundingOf<T>& rounding) {
  using Real = Wide<T>;
  using Reals = Vector<Real, kSize>;
  const Rule rule = args.rule;
  const auto& settings = *static_cast<const Settings<Real>*>(args.settings);
  T* table = static_cast<T*>(args.table);
  Real *means = static_cast<Real*>(args.means), *squares = static_cast<Real*>(args.squares);
  const int width = sorted.width;
  const bool has_squares = rule == Rule::kAdagrad || rule == Rule::kAdam;
  const bool needs_norm = rule == Rule::kRowwiseAdagrad || rule == Rule::kSquareNorm;
  const int stride = group.lanes * kSize;

  Real row_square = rule == Rule::kRowwiseAdagrad ? squares[row] : 0, norm = 0;
  // A row that needs its norm and is too wide for the registers is summed twice.
  bool is_measuring = needs_norm;
#pragma unroll 1
  for (int start = 0; start < width; start += stride) {
    const int column = start + group.lane * kSize;
    const int64_t at = int64_t{row} * width + column;
    const bool is_inside = column < width;
    const bool updates = rule != Rule::kSquareNorm && (!is_measuring || width <= stride);
    Vector<T, kSize> old = {};
    Reals old_means = {}, old_squares = {};
    RowSum<T, kSize> sum;
    if (is_inside) {
      if (updates) old = Vector<T, kSize>::LoadForUpdate(table + at);
      if (has_squares) old_squares = Reals::LoadForUpdate(squares + at);
      if (rule == Rule::kAdam) old_means = Reals::LoadForUpdate(means + at);
      sum.AddRun(sorted, begin, end, column);
#pragma unroll
      for (Real& value : sum.values) value *= settings.scale;
    }
    if (is_measuring) {
#pragma unroll
      for (Real value : sum.values) norm += value * value;
      if (start + stride < width) continue;
      norm = group.Sum(norm);
      row_square += rule == Rule::kSquareNorm ? norm : norm / width;
      if (group.lane == 0) squares[rule == Rule::kSquareNorm ? begin : row] = row_square;
      if (rule == Rule::kSquareNorm) return;
      is_measuring = false;
      if (!updates) start = -stride;
    }
    if (!is_inside || !updates) continue;
    // The kernel is bound by its instructions, so it branches once for the vector.
    Real values[kSize], new_means[kSize], new_squares[kSize];
    const auto update = [&, own = settings](Rule known) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        new_means[i] = old_means[i];
        new_squares[i] = known == Rule::kRowwiseAdagrad ? row_square : old_squares[i];
        values[i] = Change(known, own, sum.values[i], new_means[i], new_squares[i]);
      }
    };
    if (rule == Rule::kAdagrad) {
      update(Rule::kAdagrad);
    } else if (rule == Rule::kAdam) {
      update(Rule::kAdam);
    } else if (rule == Rule::kSgd) {
      update(Rule::kSgd);
    } else {
      update(Rule::kRowwiseAdagrad);
    }
    if (args.decay) {
      const Real decay = *static_cast<const Real*>(args.decay);
      Each<kSize>([&](int i) { values[i] += decay * static_cast<Real>(old[i]); });
    }
    Each<kSize>([&](int i) { values[i] = static_cast<Real>(old[i]) - values[i]; });
    if (sizeof(T) == 2 && args.noise_origin) {
      const RoundingOf<T> at_random = rounding;
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = at_random(values[i], column + i);
    }
    Vector<T, kSize>::Of([&](int i) { return static_cast<T>(values[i]); }).Store(table + at);
    if (has_squares) Reals::Of([&](int i) { return new_squares[i]; }).Store(squares + at);
    if (rule == Rule::kAdam) Reals::Of([&](int i) { return new_means[i]; }).Store(means + at);
  }
}

// A warp takes the rows that start within `span` consecutive entries, and deals them to its groups.
template <typename T, int kSize>
__global__ __launch_bounds__(kThreads,
                             8) void UpdateRows(const __grid_constant__ StepArgs args,
                                                const __grid_constant__ SortedEntries sorted,
                                                int span, int lane_bits) {
  __shared__ int all_starts[kThreads / kWarpSize][kWarpSize + 1];
  __shared__ int all_rows[kThreads / kWarpSize][kWarpSize];
  __shared__ RoundingOf<T> all_roundings[kThreads / kWarpSize][kWarpSize];
  RoundingOf<T>* roundings = all_roundings[threadIdx.x / kWarpSize];
  int *starts = all_starts[threadIdx.x / kWarpSize], *rows = all_rows[threadIdx.x / kWarpSize];
  const int entries = sorted.count, absent = sorted.absent;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first = GlobalThread() / kWarpSize * span, place = first + lane;
  const auto key = [&](int64_t p) { return InRange(p, entries) ? sorted.rows[p] : absent; };

  const int row = key(place), previous = key(place - 1), later = key(place + span);
  if (place < entries) Prefetch(sorted.sources + place);
  const bool starts_row = lane < span && row != previous && row != absent;
  const unsigned starters = __ballot_sync(kAllLanes, starts_row);
  if (starters == 0) return;
  if (starts_row) {
    const int rank = __popc(starters & ((1u << lane) - 1));
    starts[rank] = place, rows[rank] = row;
    if (sizeof(T) == 2 && args.noise_origin) roundings[rank] = {*args.noise_origin, uint32_t(row)};
  }
  // The last row may go on past the span, and most end soon after it.
  const int count = __popc(starters);
  const int last_row = Shuffle(row, kWarpSize - 1 - __clz(starters));
  const int in_span = __popc(__ballot_sync(kAllLanes, lane < span && row <= last_row));
  const int after = __popc(__ballot_sync(kAllLanes, later == last_row));
  int64_t end = first + in_span + after;
  if (after == kWarpSize)
    end = WarpSearch{}(end, entries, [&](int64_t p) { return sorted.rows[p] == last_row; });
  if (lane == 0) starts[count] = end;
  __syncwarp();

  const Group group = {1 << lane_bits, lane & ((1 << lane_bits) - 1)};
#pragma unroll 1
  for (int i = lane >> lane_bits; i < count; i += kWarpSize >> lane_bits) {
    UpdateRow<T, kSize>(args, sorted, group, rows[i], starts[i], starts[i + 1], roundings[i]);
  }
}

// Replaces the sort's payloads by source rows, and lists the scales in the same order.
template <typename Real>
__global__ void ResolveEntries(const __grid_constant__ StepArgs args, Grouping grouping,
                               int32_t* sources, Real* scales) {
  const int64_t place = GlobalThread();
  if (place >= args.entries || grouping.rows[place] == args.target.rows) return;
  int64_t source = grouping.payloads[place];
  Real scale = 1;
  if (args.weights) {
    scale = static_cast<const Real*>(args.weights)[source];
    if (const IndexArray ids = grouping.sources ? grouping.sources : args.source.index) {
      source = ids[source];
    }
  }
  if (const auto* divisors = static_cast<const Real*>(args.source.divisors)) {
    scale = DivideByCount(scale, divisors[source]);
  }
  sources[place] = source, scales[place] = scale;
}

template <typename Real>
Status Sort(const StepArgs& args, Workspace& workspace, cudaStream_t stream,
            SortedEntries& sorted) {
  const Payload payload = args.weights ? Payload::kEntry : Payload::kSourceRow;
  const bool list_sources = args.weights && args.source.addressing == Addressing::kOffsets;
  Grouping grouping;
  JAXOPS_TRY(GroupByRow({args.entries, args.target, payload, args.source, args.x, list_sources},
                        workspace, stream, grouping));
  auto* sources = const_cast<int32_t*>(grouping.payloads.LowHalf(0));
  sorted = {.count = static_cast<int>(args.entries),
            .width = static_cast<int>(args.width),
            .absent = static_cast<int>(args.target.rows),
            .rows = grouping.rows.LowHalf(0),
            .sources = sources,
            .x = args.x};
  if (!args.weights && !args.source.divisors) return Status::Ok();
  Real* scales;
  JAXOPS_TRY(workspace.Take(args.entries, scales));
  sorted.scales = scales;
  return Launch(ResolveEntries<Real>, {CeilDiv(args.entries, kBlockSize)}, stream, args, grouping,
                sources, scales);
}

template <typename T, int kSize>
Status LaunchStep(const StepArgs& args, Workspace workspace, cudaStream_t stream) {
  // A level costs a launch, which pays if it can save a thread about a hundred loads.
  constexpr int kPiecesWorthALevel = 4;
  // Smaller calls give a warp fewer entries.
  constexpr int kWarpsToFillDevice = 16384;
  SortedEntries sorted;
  JAXOPS_TRY(Sort<Wide<T>>(args, workspace, stream, sorted));
  const int64_t entries = args.entries, columns = args.width / kSize;
  for (int64_t pieces = entries / kPiece;
       pieces >= kPiecesWorthALevel && sorted.levels < kMaxLevels; pieces /= kPiece) {
    Wide<T>* room;
    JAXOPS_TRY(workspace.Take(pieces * args.width, room));
    sorted.pieces[sorted.levels++] = room;
    JAXOPS_TRY(Launch(SumPieces<T, kSize>, {CeilDiv(pieces * columns, kBlockSize)}, stream, sorted,
                      sorted.levels, FastDivisor(columns)));
  }
  const int lane_bits = std::bit_width<unsigned>(Min<int64_t>(columns, kWarpSize) - 1);
  const int span = Clamp(entries / kWarpsToFillDevice, kWarpSize >> lane_bits, kWarpSize);
  return Launch(UpdateRows<T, kSize>,
                {CeilDiv(CeilDiv(entries, span), kThreads / kWarpSize), 0, kThreads}, stream, args,
                sorted, span, lane_bits);
}

}  // namespace

Status Run(const StepArgs& args, Workspace workspace, cudaStream_t stream) {
  if (NeedsWideGrouping(args.entries, args.target.rows, args.source.rows) || args.width > 1 << 30) {
    return Status::Error(
        "a step needs fewer than 2^31 - 1 entries and rows, of at most 2^30 elements");
  }
  return DispatchDType(args.dtype, [&]<typename T>(T) {
    if constexpr (kIsFloat<T>) {
      // The state's vectors are the longest, and half precision follows them.
      constexpr int kLongest = kMaxAccessBytes / sizeof(Wide<T>);
      const bool has_vectors =
          args.width % kLongest == 0 && AreAligned({args.x, args.table, args.means, args.squares});
      return has_vectors ? LaunchStep<T, kLongest>(args, workspace, stream)
                         : LaunchStep<T, 1>(args, workspace, stream);
    } else {
      return Status::Error("integers have no gradients");
    }
  });
}

}  // namespace jaxops::rows
