// How a call is laid over blocks and threads.
//
// A block takes one tile of entries and one chunk of columns. Its threads form groups of `lanes`:
// a group handles one entry at a time, and each lane one vector of that entry's row.
#pragma once

#include "core/workspace.h"
#include "rows/cuda/tiles.cuh"

namespace jaxops::rows {

// The most entries whose rows a lane loads at once. Tile sizes are multiples of it.
constexpr int kLongestBatch = 8;
constexpr int kMaxTileSize = 8 * kBlockSize;
constexpr int kMaxScalarTileSize = 16 * kBlockSize;

// Columns are counted in vectors and run through heads and outer slices.
struct Columns {
  int vector_size;
  int lanes;
  int groups;
  int64_t span;  // consecutive columns that share their weights; no chunk straddles two spans
  uint32_t chunks_per_span;
  uint32_t chunks;
  FastDivisor group_of_thread;
  FastDivisor span_of_chunk;
  FastDivisor outer_of_element;
  FastDivisor outer_of_span;
};

struct Plan {
  Tiles tiles;
  Columns columns;
  bool tiles_vary_fastest;  // among consecutive blocks; otherwise chunks do
  FastDivisor slower_of_block;
  bool is_scalar;  // rows of one element have kernels of their own, with a thread to a row

  int64_t blocks() const { return tiles.count * columns.chunks; }
};

// Both take the edges from `workspace`. A reduction leaves room there for two partial results, of
// `partial_bytes` a lane, at each edge.
Status PlanCopy(const MapArgs& args, int vector_size, Workspace& workspace, Plan& plan);
Status PlanReduction(const MapArgs& args, int vector_size, int partial_bytes, Workspace& workspace,
                     Plan& plan);
Columns PlanJoin(const MapArgs& args, int vector_size);

struct BlockWork {
  uint32_t tile;
  uint32_t chunk;
};

__device__ inline BlockWork WorkOfBlock(const Plan& plan) {
  const uint32_t slower = plan.slower_of_block.Divide(blockIdx.x);
  if (plan.tiles_vary_fastest) return {blockIdx.x - slower * uint32_t(plan.tiles.count), slower};
  return {slower, blockIdx.x - slower * plan.columns.chunks};
}

// One thread's place.
struct Lane {
  int group;
  bool is_active;
  int64_t column;
  int64_t source_offset;  // in elements, from the start of a row in the first outer slice
  int64_t target_offset;
  int64_t weight_offset;  // from the start of an entry's weights; the same across the block
};

__device__ inline Lane LaneOfThread(const MapArgs& args, const Columns& columns, uint32_t chunk) {
  const Shape& shape = args.shape;
  Lane lane;
  uint32_t span = 0;
  lane.weight_offset = 0;
  if (chunk >= columns.chunks_per_span) {
    span = columns.span_of_chunk.Divide(chunk);
    const int64_t outer = columns.outer_of_span.Divide(span);
    lane.weight_offset = span - outer * shape.heads;
    if (args.weights_vary_by_outer) lane.weight_offset += outer * shape.entries * shape.heads;
  }
  lane.group = columns.group_of_thread.Divide(threadIdx.x);
  const int64_t in_span = int64_t{chunk - span * columns.chunks_per_span} * columns.lanes +
                          (threadIdx.x - lane.group * columns.lanes);
  lane.is_active = lane.group < columns.groups && in_span < columns.span;
  lane.column = span * columns.span + in_span;
  lane.source_offset = lane.target_offset = lane.column * columns.vector_size;
  if (shape.outer > 1) {
    const int64_t before = columns.outer_of_element.Divide(lane.source_offset) * shape.row_size();
    lane.source_offset += before * (args.source.example_rows - 1);
    lane.target_offset += before * (args.target.example_rows - 1);
  }
  return lane;
}

}  // namespace jaxops::rows
