// Rows of one element. There is no row for lanes to share, so the entries pass through shared
// memory, which keeps global accesses coalesced, and each thread then takes a whole row.
#pragma once

#include "rows/cuda/join.cuh"

namespace jaxops::rows {

// A block takes one outer slice.
__device__ inline Lane ScalarLane(const MapArgs& args, int64_t outer) {
  return {.column = outer,
          .source_offset = outer * args.source.example_rows,
          .target_offset = outer * args.target.example_rows,
          .weight_offset = args.weights_vary_by_outer ? outer * args.shape.entries : 0};
}

// The copy whose source is addressed by ids. It needs no staging at all.
template <typename T>
__global__ __launch_bounds__(kBlockSize) void GatherScalars(const __grid_constant__ MapArgs args,
                                                            const __grid_constant__ Plan plan) {
  const BlockWork work = WorkOfBlock(plan);
  const Lane lane = ScalarLane(args, work.chunk);
  const T* x = static_cast<const T*>(args.x) + lane.source_offset;
  T* out = static_cast<T*>(args.out) + lane.target_offset;
  const int64_t first = int64_t{work.tile} * plan.tiles.size;
  ForEachSource<T, true>(
      args, lane, first, Min<int64_t>(args.shape.entries - first, plan.tiles.size),
      [&](int64_t row, int) { return __ldg(x + args.source.Locate(row)); },
      [&](int, Source<T> source, T value) {
        if (source.row < 0) {
          value = FlagsOfSource(args, source.row) ? Invalid<T>() : FillOf<T>(args, source.entry);
        } else if (args.weights || args.source.divisors) {
          value = static_cast<T>(source.scale * static_cast<Wide<T>>(value));
        }
        Vector<T, 1>::Filled(value).Store(out + args.target.Locate(source.entry));
      });
}

// The copy whose source is addressed by offsets.
template <typename T>
__global__ __launch_bounds__(kBlockSize) void RepeatScalars(const __grid_constant__ MapArgs args,
                                                            const __grid_constant__ Plan plan) {
  __shared__ T values[kMaxScalarTileSize];
  const BlockWork work = WorkOfBlock(plan);
  const Tile tile = FindTile(args.source, args.shape.entries, plan.tiles, work.tile, false);
  const T* x =
      static_cast<const T*>(args.x) + work.chunk * args.source.example_rows + tile.begin.row;
  ExpandOffsets<4>(
      args.source, tile, [&](int j, bool) { return x[j]; }, FillOf<T>(args, 0),
      [&](int i, T value) { values[i] = value; });
  __syncthreads();
  T* out = static_cast<T*>(args.out) + work.chunk * args.target.example_rows + tile.begin.entry;
  ForEachInTile<8>(
      tile.entries, [&](int i) { return values[i]; }, [&](int i, T value) { out[i] = value; });
}

// Makes each of the tile's entries a partial result of its own.
template <typename Partial>
__device__ void StageScalars(const MapArgs& args, const Tile& tile, const Lane& lane,
                             Partial* staged) {
  using T = typename Partial::Element;
  const T* x = static_cast<const T*>(args.x) + lane.source_offset;
  const auto alone = [&](uint32_t flags, Wide<T> value) {
    Partial partial = Partial::Empty();
    partial.Add(args, flags, 0, [&](int) { return value; });
    return partial;
  };
  const bool is_scaled = args.weights || args.source.divisors;
  if (!args.source.index && !args.order.entries && !is_scaled && args.source.example_gap == 0) {
    x += tile.begin.entry;
    ForEachInTile<16>(
        tile.entries, [&](int i) { return x[i]; },
        [&](int i, T value) { staged[i] = alone(kPresent, static_cast<Wide<T>>(value)); });
    return;
  }
  ForEachSource<T, true>(
      args, lane, tile.begin.entry, tile.entries,
      [&](int64_t row, int) { return x[args.source.Locate(row)]; },
      [&](int i, Source<T> source, T value) {
        staged[i] =
            alone(FlagsOfSource(args, source.row), source.scale * static_cast<Wide<T>>(value));
      });
}

struct alignas(4) EntryRange {
  int16_t begin;
  int16_t end;
};

// The entries of each of the tile's first `rows` rows. The whole block must call it.
__device__ inline void StageRanges(const MapArgs& args, const Tile& tile, int rows,
                                   EntryRange* ranges) {
  const Side& target = args.target;
  if (target.addressing == Addressing::kOffsets) {
    const TileOffsets offsets(target, tile);
    ForEachInTile<4>(
        rows + 1, [&](int j) { return offsets[j]; },
        [&](int j, int start) {
          ranges[j].begin = start;
          if (j > 0) ranges[j - 1].end = start;
        });
    return;
  }
  // Ids outside the tile's rows become -1 or `rows`, which keeps them in order.
  __shared__ int16_t local_rows[kMaxScalarTileSize];
  for (int j = threadIdx.x; j < rows; j += kBlockSize) ranges[j] = {};
  ForEachInTile<8>(
      tile.entries, [&](int i) { return target.index.Load(tile.begin.entry + i); },
      [&](int i, int64_t id) {
        local_rows[i] = Clamp(id, tile.begin.row - 1, tile.begin.row + rows) - tile.begin.row;
      });
  __syncthreads();
  for (int i = threadIdx.x; i < tile.entries; i += kBlockSize) {
    const int j = local_rows[i];
    if (j < 0 || j == rows) continue;
    const uint32_t begin = i == 0 || local_rows[i - 1] != j ? i : 0;
    const uint32_t end = i + 1 == tile.entries || local_rows[i + 1] != j ? i + 1 : 0;
    // If the ids are not in fact sorted, a row has several runs, and its range means nothing.
    if (begin | end) atomicOr(reinterpret_cast<uint32_t*>(ranges + j), end << 16 | begin);
  }
}

template <typename Partial>
__device__ Partial ReduceRange(const Partial* staged, int begin, int end) {
  Partial total = Partial::Empty();
#pragma unroll 1
  for (int i = begin; i < end; i += 4) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (i + k < end) total.Append(staged[i + k]);
    }
  }
  return total;
}

// The same by a whole warp. Lane 0 gets the result.
template <typename Partial>
__device__ Partial ReduceRangeInWarp(const Partial* staged, EntryRange range) {
  const int lane = threadIdx.x % kWarpSize;
  const int share =
      (range.end - range.begin + kWarpSize - 1) / kWarpSize | 1;  // odd, for the banks
  const int begin = range.begin + lane * share;
  Partial total = ReduceRange(staged, begin, Min<int>(begin + share, range.end));
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    total.Append(Shuffle(total, lane + distance));
  }
  return total;
}

template <typename Partial>
__global__ __launch_bounds__(kBlockSize, 5) void ReduceScalars(const __grid_constant__ MapArgs args,
                                                               const __grid_constant__ Plan plan,
                                                               Carries<Partial> carries) {
  Partial* staged = reinterpret_cast<Partial*>(DynamicSharedMemory());
  const BlockWork work = WorkOfBlock(plan);
  const Tile tile =
      FindTile(args.target, args.shape.entries, plan.tiles, work.tile, work.chunk == 0);
  const Lane lane = ScalarLane(args, work.chunk);
  // A row that the tile's end splits comes after those that end in it.
  const int rows = tile.rows + tile.end.splits_row;
  if (rows == 0) return;
  // Entries and rows add up to the tile's size, give or take two, so they share its memory.
  EntryRange* ranges = reinterpret_cast<EntryRange*>(staged + tile.entries);
  if (threadIdx.x * 16 < (args.target.addressing == Addressing::kOffsets ? rows : tile.entries)) {
    const int64_t first =
        args.target.addressing == Addressing::kOffsets ? tile.begin.row : tile.begin.entry;
    Prefetch(args.target.index.LowHalf(first + threadIdx.x * 16));
  }
  StageScalars(args, tile, lane, staged);
  StageRanges(args, tile, rows, ranges);
  __syncthreads();

  const int in_warp = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int j = threadIdx.x; j - in_warp < rows; j += kBlockSize) {
    EntryRange range = j < rows ? ranges[j] : EntryRange{};
    range.end = Min<int>(range.end, tile.entries);
    const bool is_long = range.end - range.begin >= 2 * kLongRow;
    Partial total = ReduceRange(staged, range.begin, is_long ? range.begin : range.end);
    for (unsigned owners = __ballot_sync(kAllLanes, is_long); owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      const Partial result = Shuffle(ReduceRangeInWarp(staged, Shuffle(range, owner)), 0);
      if (in_warp == owner) total = result;
    }
    if (j >= rows) continue;
    if (j == tile.rows) {
      carries.Before(work.tile + 1, lane) = total;
    } else if (j == 0 && tile.begin.splits_row) {
      carries.After(work.tile, lane) = total;
    } else {
      Finish(args, lane, tile.begin.row + j, total);
    }
  }
}

}  // namespace jaxops::rows
