// Sorts of one launch, for calls where the several launches of CUB's would be most of the time.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "rows/cuda/sort_items.cuh"

namespace jaxops::rows {

// Later ones are past the last offset.
__device__ inline int UsedEntries(const GroupingArgs& args) {
  if (args.source.addressing != Addressing::kOffsets) return args.entries;
  return Offsets(args.source.index, args.source.rows, args.entries).end();
}

// An entry's place is the number of entries that sort before it. A block ranks 32 entries, and its
// warps share the counting.
constexpr int kMostRankedEntries = 8192;
constexpr int kRankingBlockSize = 1024;

__global__ __launch_bounds__(kRankingBlockSize) void RankEntries(
    const __grid_constant__ GroupingArgs args, Pairs<int32_t> out, int32_t* sources) {
  __shared__ __align__(16) int32_t keys[kMostRankedEntries];
  __shared__ int32_t places[kWarpSize];
  const int entries = args.entries, padded = gridDim.x * kWarpSize;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int entry = blockIdx.x * kWarpSize + lane;
  const bool writes = warp == 0 && entry < entries;
  const int used = UsedEntries(args);

  LoadedIndex ids[kMostRankedEntries / kRankingBlockSize];
#pragma unroll
  for (int k = 0; k < kMostRankedEntries / kRankingBlockSize; ++k) {
    ids[k] = args.target.index.Load(Min<int>(threadIdx.x + k * kRankingBlockSize, entries - 1));
  }
#pragma unroll
  for (int k = 0; k < kMostRankedEntries / kRankingBlockSize; ++k) {
    const int e = threadIdx.x + k * kRankingBlockSize;
    const int32_t key = e < used ? KeyOf(args.target, ids[k]) : args.target.rows;
    if (e < padded) keys[e] = e < entries ? key : INT32_MAX;
  }
  if (warp == 0) places[lane] = 0;
  __syncthreads();

  const int32_t payload = writes ? PayloadOf(args, entry, args.target.index[entry], sources) : 0;
  const int32_t key = keys[entry];
  int before = 0;
  if (warp == 0) {
    for (int e = entry - lane; e < entry; ++e) before += keys[e] == key;
  } else {
    for (int batch = warp - 1; batch < gridDim.x; batch += kRankingBlockSize / kWarpSize - 1) {
      const uint32_t bound = static_cast<uint32_t>(key) + (batch < blockIdx.x);
#pragma unroll
      for (int i = 0; i < kWarpSize; ++i) {
        before += static_cast<uint32_t>(keys[batch * kWarpSize + i]) < bound;
      }
    }
  }
  atomicAdd(&places[lane], before);
  __syncthreads();
  if (writes) {
    out.keys[places[lane]] = key;
    out.values[places[lane]] = payload;
  }
}

// A radix sort whose blocks wait for each other twice in each pass. Thread d looks after digit d.
constexpr int kMostGridEntries = 1 << 16;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kItemsPerThread = 4, kGridTileSize = kItemsPerThread * kBlockSize;
static_assert(kDigits == kBlockSize);

// `counts` is [blocks, kDigits].
__global__ __launch_bounds__(kBlockSize) void SortInGrid(const __grid_constant__ GroupingArgs args,
                                                         Pairs<int32_t> out, Pairs<int32_t> spare,
                                                         int32_t* sources, int32_t* counts,
                                                         int passes) {
  constexpr int kWarps = kBlockSize / kWarpSize;
  using Scan = cub::BlockScan<int, kBlockSize, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ int starts[kWarps][kDigits];  // of a warp's items with a digit
  const auto grid = cooperative_groups::this_grid();
  const int entries = args.entries, used = UsedEntries(args);
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int first = blockIdx.x * kGridTileSize + warp * kItemsPerThread * kWarpSize + lane;
  const auto each = [&](auto step) {
#pragma unroll
    for (int k = 0; k < kItemsPerThread; ++k) step(k, first + k * kWarpSize);
  };

  LoadedIndex ids[kItemsPerThread];
  int32_t keys[kItemsPerThread], payloads[kItemsPerThread];
  each([&](int k, int at) { ids[k] = args.target.index.Load(Min(at, entries - 1)); });
  each([&](int k, int at) {
    keys[k] = at < used ? KeyOf(args.target, ids[k]) : args.target.rows;
    payloads[k] = at < entries ? PayloadOf(args, at, ids[k], sources) : 0;
  });

  for (int pass = 0;; ++pass) {
    const auto digit_of = [&](int k) { return keys[k] >> pass * kDigitBits & (kDigits - 1); };
    for (int w = 0; w < kWarps; ++w) starts[w][threadIdx.x] = 0;
    __syncthreads();
    int ranks[kItemsPerThread];
    each([&](int k, int at) {
      const unsigned alike = __match_any_sync(kAllLanes, at < entries ? digit_of(k) : kDigits);
      const int earlier = __popc(alike & ((1u << lane) - 1));
      ranks[k] = starts[warp][digit_of(k)] + earlier;
      __syncwarp();
      if (at < entries && earlier == 0) starts[warp][digit_of(k)] = ranks[k] + __popc(alike);
      __syncwarp();
    });
    __syncthreads();
    int in_block = 0;
    for (int w = 0; w < kWarps; ++w) in_block += starts[w][threadIdx.x];
    counts[blockIdx.x * kDigits + threadIdx.x] = in_block;
    grid.sync();

    int in_grid = 0, start = 0, of_lower_digits;
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const int count = __ldcg(counts + block * kDigits + threadIdx.x);
      in_grid += count;
      start += block < blockIdx.x ? count : 0;
    }
    Scan(scan_storage).ExclusiveSum(in_grid, of_lower_digits);
    start += of_lower_digits;
    for (int w = 0; w < kWarps; ++w) {
      const int count = starts[w][threadIdx.x];
      starts[w][threadIdx.x] = start;
      start += count;
    }
    __syncthreads();
    const Pairs<int32_t> to = (passes - pass) % 2 ? out : spare;
    each([&](int k, int at) {
      const int place = starts[warp][digit_of(k)] + ranks[k];
      if (at < entries) to.keys[place] = keys[k], to.values[place] = payloads[k];
    });
    if (pass + 1 == passes) return;
    grid.sync();
    each([&](int k, int at) {
      keys[k] = __ldcg(to.keys + Min(at, entries - 1));
      payloads[k] = __ldcg(to.values + Min(at, entries - 1));
    });
  }
}

}  // namespace jaxops::rows
