// The second step of a reduction: finishes the rows that tile edges split, in a fixed order.
#pragma once

#include "rows/cuda/partials.cuh"

namespace jaxops::rows {

// What the tiles on both sides of an edge hold of the row that it splits. A tile that lies wholly
// inside a row stores only `Before` its end.
template <typename Partial>
struct Carries {
  Partial* data;  // [tiles - 1, 2, columns]
  int64_t columns;

  __device__ Partial& Before(int64_t edge, const Lane& lane) const {
    return data[(2 * edge - 2) * columns + lane.column];
  }
  __device__ Partial& After(int64_t edge, const Lane& lane) const {
    return data[(2 * edge - 1) * columns + lane.column];
  }

  __device__ Partial JoinBefore(int64_t first_edge, int64_t end_edge, const Lane& lane) const {
    Partial total = Partial::Empty();
    constexpr int kBatch = sizeof(Partial) <= 24 ? 4 : 2;
#pragma unroll 1
    for (int64_t edge = first_edge; edge < end_edge; edge += kBatch) {
      Partial loaded[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) loaded[k] = Before(Min(edge + k, end_edge - 1), lane);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (edge + k < end_edge) total.Append(loaded[k]);
      }
    }
    return total;
  }
};

// Each group takes one edge, and finishes the row if that is the last edge to split it.
template <typename Partial>
__global__ __launch_bounds__(kBlockSize) void JoinTiles(const __grid_constant__ MapArgs args,
                                                        const __grid_constant__ Tiles tiles,
                                                        const __grid_constant__ Columns columns,
                                                        Carries<Partial> carries) {
  constexpr int kLongRun = 16;  // edges; from here on the whole block joins one row
  __shared__ Partial pieces[kBlockSize];
  __shared__ int run_lengths[kBlockSize];

  const Edge* edges = tiles.edges;
  const int lanes = columns.lanes, groups = columns.groups;
  const Lane lane = LaneOfThread(args, columns, blockIdx.x % columns.chunks);
  const int in_group = threadIdx.x - lane.group * lanes;
  const int64_t block_edge = 1 + int64_t{blockIdx.x / columns.chunks} * groups;
  const int64_t edge = block_edge + lane.group;

  int run_length = 0;
  int64_t row = 0;
  if (lane.is_active && edge < tiles.count) {
    row = edges[edge].row;
    const auto splits = [&](int64_t e) { return edges[e].splits_row & (edges[e].row == row); };
    const bool earlier_splits = splits(edge - 1);
    if (splits(edge) & !splits(edge + 1)) {
      // Most runs are short, so the search starts near.
      int64_t first = earlier_splits ? Max<int64_t>(edge - kLongRun, 1) : edge;
      if (earlier_splits && splits(first)) first = 1;
      run_length = edge + 1 - PartitionPoint(first, edge, [&](int64_t e) { return !splits(e); });
    }
  }
  const auto finish = [&](Partial total) {
    total.Append(carries.After(edge, lane));
    Finish(args, lane, row, total);
  };
  if (run_length > 0 && run_length < kLongRun) {
    finish(carries.JoinBefore(edge + 1 - run_length, edge + 1, lane));
  }

  if (in_group == 0) run_lengths[lane.group] = run_length;
  if (!__syncthreads_or(run_length >= kLongRun)) return;
  for (int owner = 0; owner < groups; ++owner) {
    const int length = run_lengths[owner];
    if (length < kLongRun) continue;
    const int64_t end = block_edge + owner + 1;
    const int share = Max<int>(CeilDiv(length, groups), 4);
    const int64_t first = end - length + int64_t{lane.group} * share;
    if (lane.is_active) {
      pieces[threadIdx.x] = carries.JoinBefore(first, Min(first + share, end), lane);
    }
    __syncthreads();
    if (lane.is_active && lane.group == owner) {
      Partial total = Partial::Empty();
      for (int g = 0; g * share < length; ++g) total.Append(pieces[g * lanes + in_group]);
      finish(total);
    }
    __syncthreads();
  }
}

}  // namespace jaxops::rows
