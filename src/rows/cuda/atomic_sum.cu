// A sum by unsorted ids without a sort. Its order of additions differs from run to run.
//
// Where ids are evenly spread it must keep up with XLA's bare atomics, so it has few instructions:
// 32-bit ids, and no work on hot rows unless a sample of the ids shows some.
#include "cuda/dispatch.cuh"
#include "cuda/vector.cuh"
#include "rows/cuda/engine.h"
#include "rows/cuda/hot_rows.cuh"

namespace jaxops::rows {
namespace {

using cuda::Each;
using cuda::kBlockSize;
using cuda::kWarpSize;
using cuda::Vector;
using cuda::Wide;

constexpr int kWarps = kBlockSize / kWarpSize;
constexpr int kBlocksPerMultiprocessor = 5;
constexpr int kBatch = 4;  // entries whose loads a thread has in flight together

// A block takes a range of entries and a tile of columns. A warp's lanes form groups: a group
// handles one entry, and each of its lanes one vector.
struct AtomicPlan {
  HotRowsPlan hot;
  uint32_t groups;  // of a warp
  uint32_t block_entries;
  uint32_t tiles_in_row;
  uint32_t tiles;  // of all outer slices
  SmallDivisor group_of_lane;
};

// kNoRow for an id out of range.
__device__ uint32_t RowOf(const AtomicSumArgs::Side& side, int32_t id) {
  const uint32_t row = id < 0 && side.wrap ? id + side.rows : id;
  return row < side.rows ? row : kNoRow;
}

template <typename Sum, int kSize>
__device__ void AddToMemory(Sum* address, const Sum (&values)[kSize]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kSize == 4) {
    atomicAdd(reinterpret_cast<float4*>(address), {values[0], values[1], values[2], values[3]});
  } else if constexpr (kSize == 2) {
    atomicAdd(reinterpret_cast<float2*>(address), {values[0], values[1]});
  } else
#endif
    Each<kSize>([&](int i) { atomicAdd(address + i, values[i]); });
}

// What one thread reads for the entries first, first + step, ..., as far as they are before `end`.
template <typename T, int kSize>
struct Terms {
  int32_t target_ids[kBatch];
  uint32_t sources[kBatch];
  Wide<T> scales[kBatch];
  Vector<T, kSize> values[kBatch];

  // `x` and `weights` point to the thread's column. Each step goes through the whole batch.
  __device__ Terms(const AtomicSumArgs& args, const T* x, const Wide<T>* weights, uint32_t first,
                   uint32_t step, uint32_t end) {
    Each<kBatch>([&](int k) {
      const uint32_t entry = first + k * step;
      sources[k] = entry < end ? entry : kNoRow;
      target_ids[k] = entry < end ? __ldg(args.target.ids + entry) : 0;
      scales[k] = weights && entry < end ? __ldg(weights + uint64_t{entry} * args.heads) : 1;
    });
    if (args.source.ids) {
      int32_t from[kBatch];
      Each<kBatch>([&](int k) {
        from[k] = sources[k] != kNoRow ? __ldg(args.source.ids + sources[k]) : INT32_MAX;
      });
      Each<kBatch>([&](int k) { sources[k] = RowOf(args.source, from[k]); });
    }
    Each<kBatch>([&](int k) {
      values[k] = {};
      if (sources[k] == kNoRow) return;
      values[k] = Vector<T, kSize>::Load(x + uint64_t{sources[k]} * args.row_size());
    });
  }

  // Calls add(row, terms) for the entries that are present.
  template <typename Add>
  __device__ void ForEach(const AtomicSumArgs& args, Add add) const {
    Each<kBatch>([&](int k) {
      const uint32_t row = RowOf(args.target, target_ids[k]);
      Wide<T> terms[kSize];
      Each<kSize>([&](int i) { terms[i] = scales[k] * static_cast<Wide<T>>(values[k][i]); });
      if (row != kNoRow && sources[k] != kNoRow) add(row, terms);
    });
  }
};

template <typename T, int kSize>
__global__ __launch_bounds__(kBlockSize, kBlocksPerMultiprocessor) void SumAtomically(
    const __grid_constant__ AtomicSumArgs args, const __grid_constant__ AtomicPlan plan) {
  using Sum = Wide<T>;
  if (args.is_done && *args.is_done) return;
  uint32_t range = blockIdx.x, outer = 0, first_column = 0;
  if (plan.tiles > 1) {
    const uint32_t tile = blockIdx.x % plan.tiles;
    range = blockIdx.x / plan.tiles;
    outer = tile / plan.tiles_in_row;
    first_column = tile % plan.tiles_in_row * plan.hot.lanes * kSize;
  }
  const uint32_t begin = range * plan.block_entries;
  const uint32_t end = Min(begin + plan.block_entries, args.entries);
  // Of the block's entries, and of later ones if it has fewer than threads.
  const uint32_t sampled = begin + threadIdx.x * Max(plan.block_entries / kBlockSize, 1u);
  const int32_t sample = sampled < args.entries ? __ldg(args.target.ids + sampled) : INT32_MAX;

  const uint32_t warp_lane = threadIdx.x % kWarpSize;
  const uint32_t group = plan.group_of_lane.Divide(warp_lane);
  const uint32_t column = first_column + (warp_lane - group * plan.hot.lanes) * kSize;
  const bool has_work = group < plan.groups && column < args.row_size();
  const uint32_t block_group = threadIdx.x / kWarpSize * plan.groups + group;
  const uint32_t step = kWarps * plan.groups;
  const T* x = static_cast<const T*>(args.x) + args.SliceStart(args.source, outer) + column;
  Sum* out = static_cast<Sum*>(args.out) + args.SliceStart(args.target, outer);
  const Sum* weights = static_cast<const Sum*>(args.weights);
  if (weights) {
    weights += column / args.width;
    if (args.weights_vary_by_outer) weights += uint64_t{outer} * args.entries * args.heads;
  }

  const HotRows<Sum, kSize> hot(plan.hot);
  bool has_hot_rows = false;
  int slot_lane = 0;
#pragma unroll 1
  for (uint32_t first = begin; first < end; first += kBatch * step) {
    const Terms<T, kSize> terms(args, x, weights, first + block_group, step, has_work ? end : 0);
    if (first == begin) {  // Here, so that the first loads are under way meanwhile.
      has_hot_rows = hot.Choose(RowOf(args.target, sample));
      if (has_hot_rows) slot_lane = warp_lane % plan.hot.slot_lanes();
    }
    terms.ForEach(args, [&](uint32_t row, const Sum(&values)[kSize]) {
      if (has_hot_rows && hot.TryAdd(row, slot_lane, values)) return;
      AddToMemory(out + column + uint64_t{row} * args.row_size(), values);
    });
  }
  if (!has_hot_rows) return;
  hot.ForEachTotal([&](uint32_t row, int lane, const Sum(&totals)[kSize]) {
    const uint32_t start = first_column + lane * kSize;
    if (row >= args.target.rows || start >= args.row_size()) return;
    AddToMemory(out + start + uint64_t{row} * args.row_size(), totals);
  });
}

template <typename T, int kSize>
Status LaunchSum(const AtomicSumArgs& args, cudaStream_t stream) {
  // A block must have enough entries for its sums of hot rows to save atomics.
  constexpr int64_t kLeastBlockEntries = 64;
  int multiprocessors;
  JAXOPS_TRY(cuda::CountMultiprocessors(multiprocessors));
  const int64_t row_vectors = args.row_size() / kSize;
  const int64_t tiles_in_row = CeilDiv(row_vectors, kWarpSize), tiles = tiles_in_row * args.outer;
  const int lanes = CeilDiv(row_vectors, tiles_in_row), groups = kWarpSize / lanes;
  // One round of blocks, or several where the tiles would leave much of it empty.
  const int64_t round = multiprocessors * kBlocksPerMultiprocessor;
  const int64_t ranges = tiles <= round / 16 ? round / tiles : CeilDiv(4 * round, tiles);
  const int64_t share = Max(CeilDiv(args.entries, ranges), kLeastBlockEntries);
  const int64_t block_entries = RoundUp(share, kWarps * groups);

  using Hot = HotRows<Wide<T>, kSize>;
  const AtomicPlan plan = {.hot = Hot::Plan(args.target.rows, block_entries, lanes),
                           .groups = static_cast<uint32_t>(groups),
                           .block_entries = static_cast<uint32_t>(block_entries),
                           .tiles_in_row = static_cast<uint32_t>(tiles_in_row),
                           .tiles = static_cast<uint32_t>(tiles),
                           .group_of_lane = SmallDivisor(lanes)};
  const cuda::Grid grid = {CeilDiv(args.entries, block_entries) * tiles,
                           Hot::SharedBytes(plan.hot)};
  return cuda::Launch(SumAtomically<T, kSize>, grid, stream, args, plan);
}

// A lane takes a vector only if one instruction can add it, as from sm_90 on for float.
template <typename T>
Status LaunchWithVectors(const AtomicSumArgs& args, cudaStream_t stream) {
  if constexpr (std::is_same_v<Wide<T>, float>) {
    cudaFuncAttributes compiled;
    JAXOPS_TRY(cuda::Check(cudaFuncGetAttributes(&compiled, SumAtomically<T, 4>)));
    if (compiled.ptxVersion >= 90 && cuda::AreAligned({args.x, args.out})) {
      const uint32_t evenly_weighted = args.weights ? args.width : args.row_size();
      if (evenly_weighted % 4 == 0) return LaunchSum<T, 4>(args, stream);
      if (evenly_weighted % 2 == 0) return LaunchSum<T, 2>(args, stream);
    }
  }
  return LaunchSum<T, 1>(args, stream);
}

}  // namespace

Status Run(const AtomicSumArgs& args, cudaStream_t stream) {
  const bool is_empty = !args.entries || !args.outer || !args.row_size();
  if (is_empty || !args.source.rows || !args.target.rows) return Status::Ok();
  return cuda::DispatchDType(args.dtype, [&]<typename T>(T) {
    if constexpr (cuda::kIsFloat<T>) {
      return LaunchWithVectors<T>(args, stream);
    } else {
      return Status::Error("a sum without a sort takes only floats");
    }
  });
}

}  // namespace jaxops::rows
