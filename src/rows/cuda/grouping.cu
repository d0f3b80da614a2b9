#include "rows/cuda/grouping.h"

#include <bit>

#include "rows/cuda/small_sorts.cuh"
#include "rows/cuda/tiles.cuh"

namespace jaxops::rows {
namespace {

// Sorted ids that wrap are two sorted runs, the negative ids and the rest. Returns the entry at
// `place` when the two are merged by row, with ids below -rows first.
__device__ int64_t MergedEntry(const Side& target, int64_t entries, int64_t place) {
  const IndexArray ids = target.index;
  const int64_t negatives = PartitionPoint(0, entries, [&](int64_t e) { return ids[e] < 0; });
  const auto negative_is_first = [&](int64_t i) {
    const int64_t other = negatives + place - i - 1;
    return Min<int64_t>(ids[i], 0) + target.rows <= ids[other];
  };
  const int64_t taken = PartitionPoint(Max<int64_t>(place - (entries - negatives), 0),
                                       Min(place, negatives), negative_is_first);
  const int64_t other = negatives + place - taken;
  if (taken == negatives) return other;
  if (other == entries) return taken;
  return Min<int64_t>(ids[taken], 0) + target.rows <= ids[other] ? taken : other;
}

constexpr int kListTileSize = 8 * kBlockSize;

// Lists each entry's key and payload. Sorted ids need no more than that, unless some are negative.
template <typename Index>
__global__ void ListEntries(const __grid_constant__ GroupingArgs args, Pairs<Index> out) {
  const Side& target = args.target;
  const int64_t first = int64_t{blockIdx.x} * kListTileSize;
  const int count = Min<int64_t>(args.entries - first, kListTileSize);
  if (target.addressing == Addressing::kSortedIndices && target.index[0] < 0) {
    for (int64_t place = first + threadIdx.x; place < first + count; place += kBlockSize) {
      const int64_t entry = MergedEntry(target, args.entries, place), id = target.index[entry];
      out.keys[place] = id < -target.rows ? -1 : KeyOf(target, id);
      out.values[place] = PayloadOf<Index>(args, entry, id, nullptr);
    }
    return;
  }
  const auto list = [&](auto load_payload, auto to_payload) {
    struct Loaded {
      LoadedIndex id;
      decltype(load_payload(0)) payload;
    };
    ForEachInTile<8>(
        count, [&](int i) { return Loaded{target.index.Load(first + i), load_payload(first + i)}; },
        [&](int i, Loaded loaded) {
          out.keys[first + i] = KeyOf(target, loaded.id);
          out.values[first + i] = to_payload(loaded.payload, loaded.id);
        });
  };
  // A loop for each kind of payload keeps branches out from between the loads.
  if (args.payload == Payload::kSourceValue) {
    list([&](int64_t e) { return static_cast<const int32_t*>(args.x)[e]; },
         [](int32_t v, int64_t) { return v; });
  } else if (args.payload == Payload::kSourceRow && args.source.index) {
    list([&](int64_t e) { return args.source.index.Load(e); },
         [&](int64_t id, int64_t) { return args.source.RowOfId(id); });
  } else {
    list([](int64_t e) -> Index { return e; },
         [&](Index e, int64_t id) { return EntryPayload(args, e, id); });
  }
}

// The same for sources addressed by offsets.
template <typename Index>
__global__ void ListRaggedEntries(const __grid_constant__ GroupingArgs args, Tiles tiles,
                                  Pairs<Index> out, Index* listed) {
  __shared__ Index sources[kListTileSize];
  const Tile tile = FindTile(args.source, args.entries, tiles, blockIdx.x, false);
  ExpandOffsets(
      args.source, tile, [&](int j, bool) -> Index { return tile.begin.row + j; }, Index{kSkipped},
      [&](int i, Index row) { sources[i] = row; });
  __syncthreads();
  ForEachInTile<8>(
      tile.entries, [&](int i) { return args.target.index.Load(tile.begin.entry + i); },
      [&](int i, int64_t id) {
        const int64_t entry = tile.begin.entry + i;
        out.keys[entry] = sources[i] < 0 ? args.target.rows : KeyOf(args.target, id);
        out.values[entry] = PayloadOf(args, entry, id, listed, [&] { return sources[i]; });
      });
}

template <typename Index>
Status List(const GroupingArgs& args, Pairs<Index> out, Index* sources, cudaStream_t stream) {
  if (args.source.addressing != Addressing::kOffsets) {
    return Launch(ListEntries<Index>, {CeilDiv(args.entries, kListTileSize)}, stream, args, out);
  }
  const Tiles tiles = {.size = kListTileSize,
                       .count = CeilDiv(args.entries + args.source.rows, kListTileSize),
                       .rows_are_steps = true};
  return Launch(ListRaggedEntries<Index>, {tiles.count}, stream, args, tiles, out, sources);
}

template <typename Index>
Status Take(Workspace& workspace, int64_t count, Pairs<Index>& pairs) {
  JAXOPS_TRY(workspace.Take(count, pairs.keys));
  return workspace.Take(count, pairs.values);
}

template <typename Index>
Status Sort(const GroupingArgs& args, Pairs<Index> out, Index* sources, Workspace workspace,
            cudaStream_t stream) {
  const int64_t entries = args.entries, max_key = args.target.rows;
  if (args.target.addressing == Addressing::kSortedIndices) return List(args, out, sources, stream);
  if constexpr (sizeof(Index) == 4) {
    if (entries <= kMostRankedEntries) {
      return Launch(RankEntries, {CeilDiv(entries, kWarpSize), 0, kRankingBlockSize}, stream, args,
                    out, sources);
    }
  }
  Pairs<Index> spare;
  JAXOPS_TRY(Take(workspace, entries, spare));
  if constexpr (sizeof(Index) == 4) {
    const Grid grid = {.blocks = CeilDiv(entries, kGridTileSize), .is_cooperative = true};
    int64_t resident = 0;
    if (entries <= kMostGridEntries) JAXOPS_TRY(CountResidentBlocks(SortInGrid, grid, resident));
    if (grid.blocks <= resident) {
      int32_t* counts;
      JAXOPS_TRY(workspace.Take(grid.blocks * kDigits, counts));
      const int passes = CeilDiv(std::bit_width<uint64_t>(max_key | 1), kDigitBits);
      return Launch(SortInGrid, grid, stream, args, out, spare, sources, counts, passes);
    }
  }
  Pairs<Index> pairs = out;
  if (SortsInOddPasses(max_key)) std::swap(pairs, spare);
  JAXOPS_TRY(List(args, pairs, sources, stream));
  JAXOPS_TRY(SortPairs(pairs, spare, entries, max_key, workspace, stream));
  if (pairs.keys == out.keys) return Status::Ok();
  const auto copy = [&](Index* to, const Index* from) {
    return Check(
        cudaMemcpyAsync(to, from, entries * sizeof(Index), cudaMemcpyDeviceToDevice, stream));
  };
  JAXOPS_TRY(copy(out.keys, pairs.keys));
  return copy(out.values, pairs.values);
}

template <typename Index>
Status Group(const GroupingArgs& args, Workspace& workspace, cudaStream_t stream,
             Grouping& grouping) {
  Pairs<Index> out;
  Index* sources = nullptr;
  JAXOPS_TRY(Take(workspace, args.entries, out));
  if (args.list_sources) JAXOPS_TRY(workspace.Take(args.entries, sources));
  grouping = {IndexArray(out.keys), IndexArray(out.values), IndexArray(sources)};
  return Sort(args, out, sources, workspace, stream);
}

template <typename Index>
Status SortInto(const SortArgs& args, Workspace workspace, cudaStream_t stream) {
  const Pairs<Index> out = {static_cast<Index*>(args.rows), static_cast<Index*>(args.order)};
  const Payload payload = args.side.wrap ? Payload::kMarkedEntry : Payload::kEntry;
  return Sort<Index>({args.entries, args.side, payload}, out, nullptr, workspace, stream);
}

// A warp's search takes fewer trips to memory, and a thread's less work.
template <typename Search, int kThreads>
__global__ void FindStarts(StartsArgs args) {
  const int64_t row = GlobalThread() / kThreads;
  if (row > args.rows) return;
  const int64_t start = Search{}(0, args.entries, [&](int64_t e) { return args.ids[e] < row; });
  if (threadIdx.x % kThreads != 0) return;
  if (args.starts_are_64_bit) {
    static_cast<int64_t*>(args.starts)[row] = start;
  } else {
    static_cast<int32_t*>(args.starts)[row] = start;
  }
}

}  // namespace

bool NeedsWideGrouping(int64_t entries, int64_t target_rows, int64_t source_rows) {
  return Max(entries, Max(target_rows, source_rows)) >= INT32_MAX;
}

Status GroupByRow(const GroupingArgs& args, Workspace& workspace, cudaStream_t stream,
                  Grouping& grouping) {
  return NeedsWideGrouping(args.entries, args.target.rows, args.source.rows)
             ? Group<int64_t>(args, workspace, stream, grouping)
             : Group<int32_t>(args, workspace, stream, grouping);
}

Status Run(const SortArgs& args, Workspace workspace, cudaStream_t stream) {
  return (args.are_64_bit ? SortInto<int64_t> : SortInto<int32_t>)(args, workspace, stream);
}

Status Run(const StartsArgs& args, cudaStream_t stream) {
  constexpr int kWarpsInOneRound = 8192;
  const int64_t starts = args.rows + 1;
  if (starts <= kWarpsInOneRound) {
    return Launch(FindStarts<WarpSearch, kWarpSize>, {CeilDiv(starts * kWarpSize, kBlockSize)},
                  stream, args);
  }
  return Launch(FindStarts<ThreadSearch, 1>, {CeilDiv(starts, kBlockSize)}, stream, args);
}

}  // namespace jaxops::rows
