// Splits a call into tiles of equal work, whatever the skew of its ids.
//
// With entries in the order of their rows, picture one list of steps: row 0's entries, the end of
// row 0, row 1's entries, and so on (a merge path). A tile is a fixed number of steps, so a giant
// row spreads over many tiles and so does a long run of empty rows.
#pragma once

#include "cuda/launch.cuh"
#include "rows/contract.h"

namespace jaxops::rows {

using namespace jaxops::cuda;

// Where one tile ends and the next begins.
struct Edge {
  int64_t entry;
  int64_t row;
  int32_t entries_left;   // before the last offset; at most INT32_MAX
  int16_t entries_early;  // before the first offset; at most INT16_MAX
  bool splits_row;        // `row` has entries on both sides
};

struct Tiles {
  int size;
  int64_t count;
  bool rows_are_steps;  // false where empty rows need no work: then only entries count
  bool edges_are_stored;
  Edge* edges;  // [count + 1], or none
};

struct Tile {
  Edge begin;
  Edge end;
  int entries;
  int rows;  // those that end here, from begin.row on
};

struct ThreadSearch {
  template <typename Predicate>
  __device__ int64_t operator()(int64_t low, int64_t high, Predicate holds) const {
    return PartitionPoint(low, high, holds);
  }
};

// The same answer in a fifth of the round trips to memory. The whole warp must call it.
struct WarpSearch {
  template <typename Predicate>
  __device__ int64_t operator()(int64_t low, int64_t high, Predicate holds) const {
    const int lane = threadIdx.x % kWarpSize;
    while (low < high) {
      const int64_t stride = CeilDiv(high - low, kWarpSize);
      const int64_t probe = low + (lane + 1) * stride - 1;
      low += stride * __popc(__ballot_sync(kAllLanes, probe < high && holds(probe)));
      high = Min(high, low + stride - 1);
    }
    return low;
  }
};

// `side` is addressed by offsets or sorted ids. If the ids are not in fact sorted, the edge is
// still within the entries and rows.
template <typename Search>
__device__ Edge FindEdge(const Side& side, int64_t entries, const Tiles& tiles, int64_t tile,
                         Search search) {
  const int64_t rows = side.rows;
  const int64_t step = Min(tile * tiles.size, entries + (tiles.rows_are_steps ? rows : 0));
  int64_t entry, row, start = 0, end = entries;
  bool row_has_earlier_entries, row_has_later_entries;
  if (side.addressing == Addressing::kOffsets) {
    const Offsets offsets(side.index, rows, entries);
    row = search(Max<int64_t>(step - entries, 0), Min(step, rows),
                 [&](int64_t r) { return r + offsets[r + 1] < step; });
    entry = step - row;
    start = offsets[0], end = offsets.end();
    row_has_earlier_entries = row < rows && offsets[row] < entry;
    row_has_later_entries = row < rows && entry < offsets[row + 1];
  } else {
    if (tiles.rows_are_steps) {
      entry = search(Max<int64_t>(step - rows, 0), Min(step, entries),
                     [&](int64_t e) { return e + Clamp(side.index[e], 0, rows) < step; });
      row = step - entry;
    } else {
      entry = step;
      row = entry < entries ? Clamp(side.index[entry], 0, rows) : rows;
    }
    row_has_earlier_entries = row < rows && entry > 0 && side.index[entry - 1] == row;
    row_has_later_entries = row < rows && entry < entries && side.index[entry] == row;
  }
  // A row whose entries are all behind the edge belongs to the earlier tile.
  return {.entry = entry,
          .row = row + (row_has_earlier_entries && !row_has_later_entries),
          .entries_left = static_cast<int32_t>(Clamp(end - entry, 0, INT32_MAX)),
          .entries_early = static_cast<int16_t>(Clamp(start - entry, 0, INT16_MAX)),
          .splits_row = row_has_earlier_entries && row_has_later_entries};
}

// Stores the edges, if `tiles` says that they are stored.
Status StoreEdges(const Side& side, int64_t entries, const Tiles& tiles, cudaStream_t stream);

// Edges that it has to find, it also stores for later kernels. The whole block must call it.
__device__ inline Tile FindTile(const Side& side, int64_t entries, const Tiles& tiles,
                                int64_t index, bool is_first_chunk) {
  __shared__ Edge found[2];
  Tile tile;
  if (tiles.edges_are_stored) {
    tile.begin = tiles.edges[index];
    tile.end = tiles.edges[index + 1];
  } else {
    if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
      const Edge edge = FindEdge(side, entries, tiles, index + warp, WarpSearch{});
      if (threadIdx.x % kWarpSize == 0) found[warp] = edge;
    }
    __syncthreads();
    tile.begin = found[0];
    tile.end = found[1];
  }
  if (!tiles.edges_are_stored && tiles.edges && is_first_chunk && threadIdx.x == 0) {
    if (index == 0) tiles.edges[0] = tile.begin;
    tiles.edges[index + 1] = tile.end;
  }
  tile.entries = Clamp(tile.end.entry - tile.begin.entry, 0, tiles.size);
  tile.rows = tiles.rows_are_steps ? Clamp(tile.end.row - tile.begin.row, 0, tiles.size + 1) : 0;
  return tile;
}

// Offsets counted from a tile's first entry, and cut to the tile.
class TileOffsets {
 public:
  __device__ TileOffsets(const Side& side, const Tile& tile)
      : values_(side.index.LowHalf(tile.begin.row)),
        stride_(1 + side.index.is_64_bit),
        first_entry_(tile.begin.entry),
        rows_(tile.rows),
        end_(Min(tile.entries, tile.begin.entries_left)),
        start_(Min<int>(end_, tile.begin.entries_early)) {}

  // Where the tile's row j starts. All but the outermost two lie inside the tile, so their low
  // halves are enough.
  __device__ int operator[](int j) const {
    const uint32_t start = values_[Min(j, rows_) * stride_] - first_entry_;
    return j == 0 ? start_ : j > rows_ ? end_ : Min<uint32_t>(start, end_);
  }
  // Entries outside these belong to no row.
  __device__ int start() const { return start_; }
  __device__ int end() const { return end_; }

 private:
  const int32_t* values_;
  int stride_;
  uint32_t first_entry_;
  int rows_;
  int end_;
  int start_;
};

// From this length on, a warp deals with a row sooner than one thread does.
constexpr int kLongRow = 24;

// Calls visit_entry(i, label) for i in [begin, end). The whole warp must call it.
template <typename Label, typename VisitEntry>
__device__ void ExpandRow(int begin, int end, Label label, VisitEntry visit_entry) {
  const bool is_long = end - begin >= kLongRow;
  if (!is_long) {
#pragma unroll 1
    for (int i = begin; i < end; ++i) visit_entry(i, label);
  }
  for (unsigned owners = __ballot_sync(kAllLanes, is_long); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1, owner_end = Shuffle(end, owner);
    const Label owner_label = Shuffle(label, owner);
#pragma unroll 1
    for (int i = Shuffle(begin, owner) + threadIdx.x % kWarpSize; i < owner_end; i += kWarpSize) {
      visit_entry(i, owner_label);
    }
  }
}

// Calls visit_entry(i, label) for each of the tile's entries. The label is label_row(j, is_empty)
// for those of the tile's row j, and `padding` for those of no row. A thread loads `kBatch` rows
// at a time. The whole block must call it.
template <int kBatch = 1, typename Label, typename LabelRow, typename VisitEntry>
__device__ void ExpandOffsets(const Side& side, const Tile& tile, LabelRow label_row, Label padding,
                              VisitEntry visit_entry) {
  const TileOffsets offsets(side, tile);
  // A row that the tile's end splits comes after those that end in it.
  const int rows = tile.rows + tile.end.splits_row;
  // Few rows are long ones, and are dealt out so that every warp gets some.
  const int dealt = threadIdx.x % kWarpSize * (kBlockSize / kWarpSize) + threadIdx.x / kWarpSize;
  const int own = rows <= kBlockSize / 2 ? dealt : threadIdx.x;
#pragma unroll 1
  for (int first = 0; first < rows; first += kBatch * kBlockSize) {
    int begins[kBatch], ends[kBatch];
    Label labels[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int j = first + k * kBlockSize + own;
      begins[k] = offsets[j];
      ends[k] = offsets[j + 1];
      labels[k] = j < rows ? label_row(j, begins[k] == ends[k]) : padding;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) ExpandRow(begins[k], ends[k], labels[k], visit_entry);
  }
  const int used = offsets.end() - offsets.start();
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.entries - used; i += kBlockSize) {
    visit_entry(i < offsets.start() ? i : i + used, padding);
  }
}

// Calls use(i, load(i)) for i in [0, count), across the block, with `kBatch` loads in flight.
template <int kBatch = 4, typename Load, typename Use>
__device__ void ForEachInTile(int count, Load load, Use use) {
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kBlockSize) {
    decltype(load(0)) loaded[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) loaded[k] = load(Min(first + k * kBlockSize, count - 1));
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k * kBlockSize < count) use(first + k * kBlockSize, loaded[k]);
    }
  }
}

}  // namespace jaxops::rows
