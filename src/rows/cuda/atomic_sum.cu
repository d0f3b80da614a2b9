// A sum by unsorted ids without a sort. Its order of additions differs from run to run.
//
// Atomic additions to one address wait for each other, so a frequent id would take all the time.
// Each block therefore keeps the rows that it meets first in slots of shared memory, and adds those
// to the result once, at its end. A frequent id is likely to be met first.
#include <bit>
#include <cuda/atomic>

#include "cuda/dispatch.cuh"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"
#include "rows/cuda/engine.h"

namespace jaxops::rows {
namespace {

using cuda::Each;
using cuda::kBlockSize;
using cuda::kWarpSize;
using cuda::Vector;
using cuda::Wide;

constexpr int kWarps = kBlockSize / kWarpSize;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kSumBytes = 32 * 1024, kMostSlots = 1024;
constexpr int32_t kNoRow = -1;

// A block takes a range of entries and a tile of columns, and each warp a part of that range. A
// warp's lanes form groups: a group handles one entry, and each of its lanes one vector.
struct AtomicPlan {
  int lanes, groups;
  int row_vectors;
  int tiles_in_row;
  int64_t tiles;  // of all outer slices
  int64_t ranges;
  int warp_entries;
  int slot_bits;
  // A slot has several sums for each column, so that a warp's groups do not compete for one.
  int replicas;

  __host__ __device__ int slots() const { return 1 << slot_bits; }
  __host__ __device__ int slot_lanes() const { return replicas * lanes; }
};

template <typename Sum, int kSize>
__device__ void AddToMemory(Sum* address, const Sum (&values)[kSize]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<Sum, float> && kSize == 4) {
    atomicAdd(reinterpret_cast<float4*>(address), {values[0], values[1], values[2], values[3]});
    return;
  }
#endif
  Each<kSize>([&](int i) { atomicAdd(address + i, values[i]); });
}

// A block's sums, [slots, kSize, replicas, lanes], and the row that has claimed each slot.
template <typename Sum, int kSize>
struct Slots {
  const AtomicPlan& plan;
  Sum* sums;
  int32_t* rows;

  __device__ void Clear() const {
    const int count = plan.slots() * kSize * plan.slot_lanes();
    for (int i = threadIdx.x; i < count; i += kBlockSize) sums[i] = 0;
    for (int slot = threadIdx.x; slot < plan.slots(); slot += kBlockSize) rows[slot] = kNoRow;
  }

  // False if another row has the slot. Neighbouring rows get different slots.
  __device__ bool TryAdd(int32_t row, int slot_lane, const Sum (&values)[kSize]) const {
    const uint32_t scrambled = (row >> plan.slot_bits) * 0x9e3779b1u >> 16;
    const int slot = (row + scrambled) & (plan.slots() - 1);
    const ::cuda::atomic_ref<int32_t, ::cuda::thread_scope_block> claim(rows[slot]);
    int32_t owner = claim.load(::cuda::memory_order_relaxed);
    if (owner == kNoRow) owner = atomicCAS(rows + slot, kNoRow, row);
    if (owner != kNoRow && owner != row) return false;
    Each<kSize>([&](int i) {
      atomicAdd(sums + (slot * kSize + i) * plan.slot_lanes() + slot_lane, values[i]);
    });
    return true;
  }

  __device__ void Total(int slot, int lane, Sum (&totals)[kSize]) const {
    // Each slot starts at another replica, which spreads a warp's reads over the banks.
    int replica = slot % plan.replicas;
    for (int count = 0; count < plan.replicas; ++count) {
      const Sum* first = sums + slot * kSize * plan.slot_lanes() + replica * plan.lanes + lane;
      Each<kSize>([&](int i) { totals[i] += first[i * plan.slot_lanes()]; });
      if (++replica == plan.replicas) replica = 0;
    }
  }
};

// Calls add(row, sums) for this thread's entries in [begin, end). Neighbours with one target are
// summed first.
template <typename T, int kSize, typename Add>
__device__ void ReadEntries(const AtomicSumArgs& args, uint32_t begin, uint32_t end, int step,
                            int64_t outer, int column, Add add) {
  constexpr int kBatch = kSize == 1 ? 8 : 4;
  const Shape& shape = args.shape;
  const T* x = static_cast<const T*>(args.x) + outer * args.source.example_rows * shape.row_size();
  const auto* weights = static_cast<const Wide<T>*>(args.weights);
  if (weights) {
    weights += column / shape.width;
    if (args.weights_vary_by_outer) weights += outer * shape.entries * shape.heads;
  }
  int32_t current = kNoRow;
  Wide<T> sums[kSize] = {};
#pragma unroll 1
  for (uint32_t first = begin; first < end; first += kBatch * step) {
    // Each step goes through the whole batch, so that its loads are in flight together.
    const auto entry = [&](int k) { return Min<uint32_t>(first + k * step, end - 1); };
    LoadedIndex targets[kBatch];
    int32_t sources[kBatch];
    Wide<T> scales[kBatch];
    Vector<T, kSize> values[kBatch];
    Each<kBatch>([&](int k) { targets[k] = args.target.index.Load(entry(k)); });
    Each<kBatch>([&](int k) { scales[k] = weights ? weights[entry(k) * shape.heads] : 1; });
    if (args.source.index) {
      LoadedIndex ids[kBatch];
      Each<kBatch>([&](int k) { ids[k] = args.source.index.Load(entry(k)); });
      Each<kBatch>([&](int k) { sources[k] = args.source.RowOfId(ids[k]); });
    } else {
      Each<kBatch>([&](int k) { sources[k] = entry(k); });
    }
    Each<kBatch>([&](int k) {
      values[k] = Vector<T, kSize>::Load(x + args.source.Locate(Max(sources[k], 0)) + column);
    });
    Each<kBatch>([&](int k) {
      const int32_t row = args.target.RowOfId(targets[k]);
      if (row < 0 || sources[k] < 0 || first + k * step >= end) return;
      if (row != current) {
        if (current != kNoRow) add(current, sums);
        current = row;
        Each<kSize>([&](int i) { sums[i] = 0; });
      }
      Each<kSize>([&](int i) { sums[i] += scales[k] * static_cast<Wide<T>>(values[k][i]); });
    });
  }
  if (current != kNoRow) add(current, sums);
}

template <typename T, int kSize>
__global__ __launch_bounds__(kBlockSize, kBlocksPerMultiprocessor) void SumAtomically(
    const __grid_constant__ AtomicSumArgs args, const __grid_constant__ AtomicPlan plan) {
  using Sum = Wide<T>;
  if (args.is_done && *args.is_done) return;
  __shared__ Sum slot_sums[kSumBytes / sizeof(Sum)];
  __shared__ int32_t slot_rows[kMostSlots];
  const Slots<Sum, kSize> slots = {plan, slot_sums, slot_rows};
  slots.Clear();
  __syncthreads();

  const uint32_t range = blockIdx.x / static_cast<uint32_t>(plan.tiles);
  const uint32_t tile = blockIdx.x % static_cast<uint32_t>(plan.tiles);
  const int64_t outer = tile / plan.tiles_in_row;
  const int first_vector = tile % plan.tiles_in_row * plan.lanes;
  Sum* out = static_cast<Sum*>(args.out) + outer * args.target.example_rows * args.shape.row_size();

  const int warp_lane = threadIdx.x % kWarpSize;
  const int group = warp_lane / plan.lanes;
  const int vector = first_vector + warp_lane % plan.lanes;
  const int64_t begin = (int64_t{range} * kWarps + threadIdx.x / kWarpSize) * plan.warp_entries;
  const int64_t end = Min(begin + plan.warp_entries, args.shape.entries);
  if (group < plan.groups && vector < plan.row_vectors && begin < end) {
    const int column = vector * kSize;
    const int slot_lane = warp_lane % plan.slot_lanes();
    const auto add = [&](int32_t row, const Sum(&sums)[kSize]) {
      if (slots.TryAdd(row, slot_lane, sums)) return;
      AddToMemory(out + args.target.Locate(row) + column, sums);
    };
    ReadEntries<T, kSize>(args, begin + group, end, plan.groups, outer, column, add);
  }
  __syncthreads();

  for (int item = threadIdx.x; item < plan.slots() * plan.lanes; item += kBlockSize) {
    const int slot = item / plan.lanes, lane = item % plan.lanes;
    if (slot_rows[slot] == kNoRow || first_vector + lane >= plan.row_vectors) continue;
    Sum totals[kSize] = {};
    slots.Total(slot, lane, totals);
    AddToMemory(out + args.target.Locate(slot_rows[slot]) + (first_vector + lane) * kSize, totals);
  }
}

// `capacity` counts the vectors of sums that a block has.
void PlanSlots(int64_t rows, int capacity, AtomicPlan& plan) {
  // With fewer, a warp's groups would wait too long for each other at a frequent id.
  constexpr int kLeastReplicas = 8;
  const int64_t block_entries = int64_t{plan.warp_entries} * kWarps;
  const int64_t for_every_row = std::bit_ceil<uint64_t>(rows);
  const int replicas_for_every_row =
      Min<int64_t>(capacity / for_every_row / plan.lanes, plan.groups);
  const bool holds_every_row = for_every_row <= Min<int64_t>(kMostSlots, block_entries) &&
                               replicas_for_every_row >= Min(kLeastReplicas, plan.groups);
  plan.replicas = holds_every_row ? replicas_for_every_row : plan.groups;
  // Slots that each catch one entry only cost time.
  const int64_t useful = Max<int64_t>(block_entries / 8, 16);
  const int64_t slots =
      holds_every_row ? for_every_row : Min<int64_t>(useful, capacity / plan.slot_lanes());
  plan.slot_bits = std::bit_width<uint64_t>(Min<int64_t>(slots, kMostSlots)) - 1;
}

template <typename T, int kSize>
Status LaunchSum(const AtomicSumArgs& args, cudaStream_t stream) {
  int multiprocessors;
  JAXOPS_TRY(cuda::CountMultiprocessors(multiprocessors));
  AtomicPlan plan = {.row_vectors = static_cast<int>(args.shape.row_size() / kSize)};
  plan.tiles_in_row = CeilDiv(plan.row_vectors, kWarpSize);
  plan.tiles = plan.tiles_in_row * args.shape.outer;
  plan.lanes = CeilDiv(plan.row_vectors, plan.tiles_in_row);
  plan.groups = kWarpSize / plan.lanes;
  // One round of blocks, or several where the tiles do not divide it evenly.
  const int64_t round = multiprocessors * kBlocksPerMultiprocessor;
  const int64_t ranges =
      plan.tiles <= round / 16 ? round / plan.tiles : CeilDiv(4 * round, plan.tiles);
  plan.warp_entries = RoundUp(CeilDiv(args.shape.entries, ranges * kWarps), plan.groups);
  plan.ranges = CeilDiv(args.shape.entries, int64_t{plan.warp_entries} * kWarps);
  PlanSlots(args.target.rows, kSumBytes / sizeof(Wide<T>) / kSize, plan);
  return cuda::Launch(SumAtomically<T, kSize>, {plan.ranges * plan.tiles}, stream, args, plan);
}

}  // namespace

Status Run(const AtomicSumArgs& args, cudaStream_t stream) {
  const Shape& shape = args.shape;
  if (shape.entries * args.source.rows == 0 ||
      args.target.rows * shape.outer * shape.row_size() == 0) {
    return Status::Ok();
  }
  if (Max(Max(shape.entries, shape.row_size()), Max(args.source.rows, args.target.rows)) >
      INT32_MAX) {
    return Status::Error("a sum without a sort takes fewer than 2^31 entries, rows and columns");
  }
  return cuda::DispatchDType(args.dtype, [&]<typename T>(T) {
    if constexpr (cuda::kIsFloat<T>) {
      // Shorter rows get more slots from a lane for each element.
      constexpr int kSize = cuda::kMaxAccessBytes / sizeof(Wide<T>), kLeastForVectors = 16;
      const int64_t evenly_weighted = args.weights ? shape.width : shape.row_size();
      const bool has_vectors = evenly_weighted % kSize == 0 &&
                               shape.row_size() >= kLeastForVectors &&
                               cuda::AreAligned({args.x, args.out});
      return has_vectors ? LaunchSum<T, kSize>(args, stream) : LaunchSum<T, 1>(args, stream);
    } else {
      return Status::Error("a sum without a sort takes only floats");
    }
  });
}

}  // namespace jaxops::rows
