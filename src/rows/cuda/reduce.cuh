// The segmented reduction: entries arrive in the order of their targets, and each target row is
// written once. Sums nest in three fixed levels (a group, a tile, the tiles of a row), which is
// what makes them both reproducible and accurate.
#pragma once

#include "cuda/dispatch.cuh"
#include "rows/cuda/join.cuh"
#include "rows/cuda/kernels.h"
#include "rows/cuda/scalars.cuh"

namespace jaxops::rows {

// Fills `targets` for the tile's entries and `is_empty` for its rows.
__device__ inline void StageTargets(const MapArgs& args, const Tile& tile, int64_t* targets,
                                    bool* is_empty) {
  const Side& target = args.target;
  if (target.addressing == Addressing::kOffsets) {
    const auto label_row = [&](int j, bool empty) {
      is_empty[j] = empty;
      return tile.begin.row + j;
    };
    ExpandOffsets(target, tile, label_row, kSkipped, [&](int i, int64_t row) { targets[i] = row; });
    return;
  }
  for (int j = threadIdx.x; j < tile.rows; j += kBlockSize) is_empty[j] = true;
  ForEachInTile(
      tile.entries, [&](int i) { return target.index.Load(tile.begin.entry + i); },
      [&](int i, int64_t id) { targets[i] = InRange(id, target.rows) ? id : kSkipped; });
}

// Needs the staged targets. For sorted ids it completes `is_empty`.
template <typename T, Note kNote>
__device__ void StageSources(const MapArgs& args, const Tile& tile, const Lane& lane,
                             const Stage<T, kNote>& stage, bool* is_empty) {
  const bool has_ids = args.target.addressing != Addressing::kOffsets;
  ForEachSource<T, kNote == Note::kScale>(
      args, lane, tile.begin.entry, tile.entries, [&](int64_t, int i) { return stage.targets[i]; },
      [&](int i, Source<T> source, int64_t target) {
        const bool is_last =
            i + 1 < tile.entries ? stage.targets[i + 1] != target : !tile.end.splits_row;
        const bool ends_row = is_last && target >= 0;
        if (const int64_t j = target - tile.begin.row;
            has_ids && ends_row && InRange(j, tile.rows)) {
          // Atomic, since a row can end twice if the ids are not in fact sorted.
          atomicAnd(reinterpret_cast<uint32_t*>(is_empty) + j / 4, ~(0xffu << j % 4 * 8));
        }
        if (target < 0) source.row = kSkipped;
        stage.Set(args, i, source, target, ends_row ? kEndsRow : 0);
      });
  stage.Pad(args, tile.entries);
}

// Reduces the staged entries [begin, end) and returns what follows the last row that ends there.
// The first row to end may have begun in another group, so it is left in `first_row`, and the slot
// where it ends in `first_row_end`. The others are finished.
template <typename Partial, typename Reader, typename T>
__device__ Partial ReduceEntries(const MapArgs& args, const Lane& lane,
                                 const Stage<T, Reader::kNote>& stage, int begin, int end,
                                 Partial& first_row, int& first_row_end) {
  // As many loads in flight as the registers allow.
  constexpr int kLength = Partial::kHasWinners ? kLongestBatch / 2 : Reader::kBatchLength;
  Partial partial = Partial::Empty();
#pragma unroll 1
  for (int first = begin; first < end; first += kLength) {
    const Batch<kLength> batch(stage.flags, first);
    typename Reader::Row rows[kLength];
    Reader::Load(args, lane, stage, batch, rows);
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      int32_t entry = 0;
      if constexpr (Partial::kHasWinners) entry = stage.notes[first + k];
      partial.Add(args, batch.flags(k), entry,
                  [&](int i) { return Reader::Value(stage, first + k, rows[k], i); });
      if (batch.flags(k) & kEndsRow) {
        if (first_row_end < 0) {
          first_row = partial;
          first_row_end = first + k;
        } else {
          Finish(args, lane, stage.targets[first + k], partial);
        }
        partial = Partial::Empty();
      }
    }
  }
  return partial;
}

// Four blocks a multiprocessor leave a thread 64 registers, which hold one batch of rows.
template <typename Partial, typename Reader>
__global__ __launch_bounds__(kBlockSize, 4) void ReduceTiles(const __grid_constant__ MapArgs args,
                                                             const __grid_constant__ Plan plan,
                                                             Carries<Partial> carries) {
  using TileStage = Stage<typename Partial::Element, Reader::kNote>;
  char* memory = DynamicSharedMemory();
  Partial* partials = reinterpret_cast<Partial*>(memory);
  memory += kBlockSize * sizeof(Partial);
  const TileStage stage(memory, plan.tiles.size);
  bool* is_empty = reinterpret_cast<bool*>(memory + TileStage::kBytesPerEntry * plan.tiles.size);

  const BlockWork work = WorkOfBlock(plan);
  const Tile tile =
      FindTile(args.target, args.shape.entries, plan.tiles, work.tile, work.chunk == 0);
  const Lane lane = LaneOfThread(args, plan.columns, work.chunk);
  const int lanes = plan.columns.lanes, groups = plan.columns.groups;
  // The sources' ids are needed next, and can be on their way from memory meanwhile.
  if (const IndexArray ids = args.order.entries ? args.order.entries : args.source.index;
      ids && threadIdx.x * 8 < tile.entries) {
    Prefetch(ids.LowHalf(tile.begin.entry + threadIdx.x * 8));
  }
  StageTargets(args, tile, stage.targets, is_empty);
  __syncthreads();
  StageSources(args, tile, lane, stage, is_empty);
  __syncthreads();

  const int share = ((tile.entries - 1) / (kLongestBatch * groups) + 1) * kLongestBatch;
  const int begin = lane.group * share, end = Min(begin + share, tile.entries);
  int first_row_end = -1;
  Partial first_row = Partial::Empty();
  if (lane.is_active) {
#pragma unroll 1
    for (int j = lane.group; j < tile.rows; j += groups) {
      if (is_empty[j]) Finish(args, lane, tile.begin.row + j, Partial::Empty());
    }
    Partial rest = ReduceEntries<Partial, Reader>(args, lane, stage, begin, end,
                                                  partials[threadIdx.x], first_row_end);
    if (first_row_end >= 0) {
      first_row = partials[threadIdx.x];
      rest.flags |= kEndsRow;
    }
    partials[threadIdx.x] = rest;
  }
  __syncthreads();
  if (!lane.is_active) return;

  // Prepends what the groups up to `thread`'s left unfinished. False if a row ended on the way.
  const auto reaches_tile_start = [&](int thread, Partial& total) {
    for (; thread >= 0; thread -= lanes) {
      Partial earlier = partials[thread];
      const bool row_ended = earlier.flags & kEndsRow;
      earlier.Append(total);
      total = earlier;
      if (row_ended) return false;
    }
    return true;
  };
  if (first_row_end >= 0) {
    if (reaches_tile_start(static_cast<int>(threadIdx.x) - lanes, first_row) &&
        tile.begin.splits_row) {
      carries.After(work.tile, lane) = first_row;
    } else {
      Finish(args, lane, stage.targets[first_row_end], first_row);
    }
  }
  if (tile.end.splits_row && begin < end && end == tile.entries) {
    Partial last_row = Partial::Empty();
    reaches_tile_start(threadIdx.x, last_row);
    carries.Before(work.tile + 1, lane) = last_row;
  }
}

template <typename Partial, typename Reader>
Status LaunchReduction(const MapArgs& args, Workspace workspace, cudaStream_t stream) {
  using TileStage = Stage<typename Partial::Element, Reader::kNote>;
  Plan plan;
  JAXOPS_TRY(PlanReduction(args, Partial::kSize, sizeof(Partial), workspace, plan));
  if (plan.tiles.count == 0) return Status::Ok();
  const int64_t inner_edges = plan.tiles.count - 1;
  Carries<Partial> carries = {nullptr, args.shape.outer * args.shape.row_size() / Partial::kSize};
  JAXOPS_TRY(workspace.Take(inner_edges * 2 * carries.columns, carries.data));

  JAXOPS_TRY(StoreEdges(args.target, args.shape.entries, plan.tiles, stream));
  auto* kernel = ReduceTiles<Partial, Reader>;
  int shared_bytes =
      kBlockSize * sizeof(Partial) + (TileStage::kBytesPerEntry + 1) * plan.tiles.size + 4;
  if constexpr (Partial::kSize == 1 && !Partial::kHasWinners) {
    if (plan.is_scalar) {
      kernel = ReduceScalars<Partial>;
      shared_bytes = (plan.tiles.size + 4) * sizeof(Partial);
    }
  }
  JAXOPS_TRY(Launch(kernel, {plan.blocks(), shared_bytes}, stream, args, plan, carries));
  const Columns columns = PlanJoin(args, Partial::kSize);
  return Launch(JoinTiles<Partial>, {CeilDiv(inner_edges, columns.groups) * columns.chunks}, stream,
                args, plan.tiles, columns, carries);
}

template <typename T>
Status Reduce(const MapArgs& args, Workspace workspace, cudaStream_t stream) {
  return DispatchVectorSize<T>(args, [&](auto size) {
    constexpr int kSize = size;
    if (args.operation != Operation::kMax && args.operation != Operation::kMin) {
      return DispatchReader<T, kSize>(args, [&]<typename Reader>(std::type_identity<Reader>) {
        return LaunchReduction<PartialSum<T, kSize>, Reader>(args, workspace, stream);
      });
    }
    if (!args.out_winners) {
      return LaunchReduction<PartialExtremum<T, kSize, false>, PlainReader<T, kSize>>(
          args, workspace, stream);
    }
    if constexpr (kIsFloat<T>) {
      return LaunchReduction<PartialExtremum<T, kSize, true>, PlainReader<T, kSize, Note::kEntry>>(
          args, workspace, stream);
    }
    return Status::Error("integers have no derivatives");
  });
}

}  // namespace jaxops::rows
