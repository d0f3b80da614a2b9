// Moves rows when no two entries share a target: gathers, repeats and overwrites.
#pragma once

#include "cuda/dispatch.cuh"
#include "rows/cuda/kernels.h"
#include "rows/cuda/readers.cuh"
#include "rows/cuda/scalars.cuh"

namespace jaxops::rows {

// Stages the block's tile and returns its number of entries. Those that write get kEndsRow.
template <typename T, Note kNote>
__device__ int StageCopy(const MapArgs& args, const Plan& plan, int64_t tile_index,
                         const Lane& lane, const Stage<T, kNote>& stage) {
  const int64_t entries = args.shape.entries;
  if (args.source.addressing == Addressing::kOffsets) {
    const Tile tile = FindTile(args.source, entries, plan.tiles, tile_index, false);
    ExpandOffsets(
        args.source, tile, [&](int j, bool) { return tile.begin.row + j; }, kSkipped,
        [&](int i, int64_t row) { stage.targets[i] = row; });
    __syncthreads();
    for (int i = threadIdx.x; i < tile.entries; i += kBlockSize) {
      const int64_t entry = tile.begin.entry + i;
      stage.Set(args, i, {entry, stage.targets[i], 1}, entry, kEndsRow);
      stage.targets[i] = entry;
    }
    return tile.entries;
  }
  const int64_t first = tile_index * plan.tiles.size;
  const int count = Min<int64_t>(entries - first, plan.tiles.size);
  ForEachSource<T, kNote == Note::kScale>(
      args, lane, first, count,
      [&](int64_t, int i) {
        return args.target.index ? args.target.index.Load(first + i) : LoadedIndex{};
      },
      [&](int i, Source<T> source, int64_t id) {
        const int64_t target = args.target.index ? args.target.RowOfId(id) : first + i;
        if (target < 0) source.row = kSkipped;
        const bool keeps_base = source.row < 0 && args.operation == Operation::kOverwrite;
        stage.targets[i] = target;
        stage.Set(args, i, source, target, keeps_base ? 0 : kEndsRow);
      });
  return count;
}

template <typename T, int kSize, typename Reader>
__global__ __launch_bounds__(kBlockSize) void CopyRows(const __grid_constant__ MapArgs args,
                                                       const __grid_constant__ Plan plan) {
  constexpr int kLength = kLongestBatch / 2;  // a longer batch is no faster here
  using Row = Vector<T, kSize>;
  const Stage<T, Reader::kNote> stage(DynamicSharedMemory(), plan.tiles.size);
  const BlockWork work = WorkOfBlock(plan);
  const Lane lane = LaneOfThread(args, plan.columns, work.chunk);
  const int count = StageCopy(args, plan, work.tile, lane, stage);
  stage.Pad(args, count);
  __syncthreads();
  if (!lane.is_active) return;

  T* out = static_cast<T*>(args.out) + lane.target_offset;
#pragma unroll 1
  for (int first = lane.group * kLength; first < count; first += plan.columns.groups * kLength) {
    const Batch<kLength> batch(stage.flags, first);
    typename Reader::Row rows[kLength];
    Reader::Load(args, lane, stage, batch, rows);
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      if (!(batch.flags(k) & kEndsRow)) continue;
      const int64_t target = stage.targets[first + k];
      Row row;
      if (!batch.is_present(k)) {
        row = Row::Filled(batch.flags(k) & kInvalid ? Invalid<T>() : FillOf<T>(args, target));
      } else if constexpr (Reader::kNote == Note::kNone) {
        row = rows[k];
      } else {
        row = Row::Of(
            [&](int i) { return static_cast<T>(Reader::Value(stage, first + k, rows[k], i)); });
      }
      row.Store(out + args.target.Locate(target));
    }
  }
}

template <typename T>
Status Copy(const MapArgs& args, Workspace workspace, cudaStream_t stream) {
  return DispatchVectorSize<T>(args, [&](auto size) {
    constexpr int kSize = size;
    return DispatchReader<T, kSize>(args, [&]<typename Reader>(std::type_identity<Reader>) {
      Plan plan;
      JAXOPS_TRY(PlanCopy(args, kSize, workspace, plan));
      JAXOPS_TRY(StoreEdges(args.source, args.shape.entries, plan.tiles, stream));
      if (plan.is_scalar) {
        const bool is_repeat = args.source.addressing == Addressing::kOffsets;
        return Launch(is_repeat ? RepeatScalars<T> : GatherScalars<T>, {plan.blocks()}, stream,
                      args, plan);
      }
      const int shared_bytes = Stage<T, Reader::kNote>::kBytesPerEntry * plan.tiles.size;
      return Launch(CopyRows<T, kSize, Reader>, {plan.blocks(), shared_bytes}, stream, args, plan);
    });
  });
}

}  // namespace jaxops::rows
