// Reduces rows that offsets describe, with no staging and no search before the first load.
//
// A team of lanes holds one chunk of a row's columns. It takes a short row alone, and the teams of
// a block share a longer one: in turn, or if it has teams to spare, all at once. Entries are also
// cut into pieces of a fixed size: a row that holds the starts of two or more is left to those
// pieces' blocks, whose results are then joined.
//
// A Task is made from its Args and a Team, and has
//   Partial                    with Empty() and Append(later)
//   Reduce(row, begin, end)    over those places; the whole warp calls it
//   Finish(row, partial)       for lanes with a column
//   static ClearUnused(args, begin, end)   for places of no row; the whole grid calls it
#pragma once

#include <cooperative_groups.h>

#include "rows/cuda/tiles.cuh"
#include "rows/cuda/walk_plan.h"

namespace jaxops::rows {

struct Team {
  int lanes;
  int lane;
  int64_t column;
  bool has_column;

  // `value` as lane `from` of the team holds it. The whole warp must call it.
  template <typename T>
  __device__ T From(int from, T value) const {
    return __shfl_sync(kAllLanes, value, from, lanes);
  }
};

// What stands at a place. The source is negative if the entry is absent.
struct Found {
  int entry;
  int source;
};

// Each lane resolves one place, so that a team waits for ids once for that many entries. Then
// `visit(prepare(found), first)` takes the entries of lanes `first` to `first + kBatch`.
template <int kBatch, typename Prepare, typename Visit>
__device__ void ForEachBatch(const Team& team, const Order& order, const Side& source, int entries,
                             int begin, int end, Prepare prepare, Visit visit) {
#pragma unroll 1
  for (int left = end - begin; __any_sync(kAllLanes, left > 0); left -= team.lanes) {
    Order::Item item = {kSkipped, false};
    if (team.lane < left) item = order.At(end - left + team.lane, entries);
    Found found = {static_cast<int>(item.entry), kSkipped};
    if (item.is_present) {
      found.source = source.index ? source.RowOfId(source.index[found.entry]) : found.entry;
    }
    const auto own = prepare(found);
    const int most = Min(__reduce_max_sync(kAllLanes, left), team.lanes);
#pragma unroll 1
    for (int first = 0; first < most; first += kBatch) visit(own, first);
  }
}

// Places of one row. There is no work if the row is negative.
struct Span {
  int row;
  int begin;
  int end;
};

__device__ inline Span NoSpan() { return {-1, 0, 0}; }

// As `Offsets` has them. Those that mean anything fit in their low halves.
__device__ inline int OffsetAt(const Walk& walk, int row) {
  return Max(Min(Min(*walk.offsets.LowHalf(row), *walk.offsets.LowHalf(walk.rows)), walk.entries),
             0);
}

__device__ inline Span SpanOfRow(const Walk& walk, int row) {
  const int begin = OffsetAt(walk, row);
  return {row, begin, Max(OffsetAt(walk, row + 1), begin)};
}

// The pieces that start inside a row are the first to the last. With two or more, it is spread.
__device__ inline int FirstPiece(const Walk& walk, Span row) {
  return ((row.begin - 1) >> walk.piece_bits) + 1;
}
__device__ inline int LastPiece(const Walk& walk, Span row) {
  return (row.end - 1) >> walk.piece_bits;
}
__device__ inline bool IsSpread(const Walk& walk, Span row) {
  return LastPiece(walk, row) > FirstPiece(walk, row);
}

// The spread row in which `piece` starts, if any. The whole warp must call it.
__device__ inline Span SpreadRowAt(const Walk& walk, int piece) {
  const int place = piece << walk.piece_bits;
  const auto ends_before = [&](int64_t row) { return *walk.offsets.LowHalf(row + 1) <= place; };
  const Span row = SpanOfRow(walk, WarpSearch{}(0, walk.rows - 1, ends_before));
  return row.begin <= place && place < row.end && IsSpread(walk, row) ? row : NoSpan();
}

// A team's part of a row, which it may share with its neighbours.
struct Share {
  Span span;
  // In one register.
  unsigned rank : 8 = 0, teams : 8 = 1;  // among those of the row
  unsigned most_teams : 16 = 1;          // of any row of the block
};

// Of a span that all teams share, in whole batches.
__device__ inline Share ShareOf(Span span, const Walk& walk) {
  const unsigned length = span.end - span.begin, team = threadIdx.x >> walk.lane_bits;
  const unsigned each = (((length - 1) >> walk.team_bits) | (kLeastTeamLanes - 1)) + 1;
  const auto place = [&](unsigned t) -> int { return span.begin + Min(t * each, length); };
  return {{span.row, place(team), place(team + 1)},
          team,
          unsigned(walk.teams()),
          unsigned(walk.teams())};
}

// Each of the first `count` lanes has a row, the same in every warp. A row gets one team, and the
// other teams go to the rows by how much more than a batch they have.
__device__ inline Share DealTeams(const Walk& walk, Span row, int count) {
  constexpr int kLongest = 1 << 24;  // so that no sum or product wraps
  const int lane = threadIdx.x % kWarpSize, team = threadIdx.x >> walk.lane_bits;
  const unsigned excess = Min(Max(row.end - row.begin - kLeastTeamLanes, 0), kLongest);
  const unsigned total = __reduce_add_sync(kAllLanes, excess);
  const unsigned extra = Min((walk.teams() - count) * excess / Max(total, 1u),
                             (excess + kLeastTeamLanes - 1) / kLeastTeamLanes);
  int first = lane;
  Each<5>([&](int bit) {
    first += __popc(__ballot_sync(kAllLanes, extra >> bit & 1) & ((1u << lane) - 1)) << bit;
  });
  const unsigned firsts = __reduce_or_sync(kAllLanes, lane < count ? 1u << first : 0);
  const int owner = __popc(firsts & ((2u << team) - 1)) - 1;
  row = Shuffle(row, owner);
  const unsigned rank = team - Shuffle(first, owner), teams = 1 + Shuffle(extra, owner);
  const unsigned length = row.end - row.begin, each = (length + teams - 1) / teams;
  const auto place = [&](unsigned i) -> int { return row.begin + Min(i * each, length); };
  return {rank < teams ? Span{row.row, place(rank), place(rank + 1)} : NoSpan(), rank, teams,
          1u + __reduce_max_sync(kAllLanes, extra)};
}

// Appends the results of a row's teams in their order. The first team gets the total.
template <typename Partial>
__device__ void MergeTeams(const Walk& walk, const Share& share, Partial& own) {
  if (share.most_teams == 1) return;
  Partial* partials = reinterpret_cast<Partial*>(DynamicSharedMemory());
#pragma unroll 1
  for (int distance = 1; distance < share.most_teams; distance *= 2) {
    const int place = share.rank & (2 * distance - 1);
    if (place == distance) partials[threadIdx.x] = own;
    __syncthreads();
    if (place == 0 && share.rank + distance < share.teams) {
      own.Append(partials[threadIdx.x + (distance << walk.lane_bits)]);
    }
  }
  __syncthreads();
}

struct Item {
  int index;  // among the pieces and then the row items
  Team team;
};

__device__ inline Item ItemAt(const Walk& walk, unsigned item) {
  const int index = walk.chunks == 1 ? item : walk.index_of_item.Divide(item);
  const int lane = threadIdx.x & (walk.lanes() - 1);
  const int64_t column = (int64_t{item - index * walk.chunks} << walk.lane_bits) + lane;
  return {index, {walk.lanes(), lane, column, column < walk.columns}};
}

// It is in shared memory, which leaves the registers to the loads.
struct BlockState {
  Span shared[kBlockSize / kLeastTeamLanes];  // what each team needs all others for
  bool has_join;
  unsigned report;
};

// The item's row `i`, unless it is spread. Neighbours go to different blocks, since long rows often
// come together.
__device__ inline Span RowOfItem(const Walk& walk, Item item, int i) {
  const unsigned index = item.index - walk.pieces + unsigned(i) * walk.row_items;
  if (i >= walk.rows_per_item || index >= walk.rows) return NoSpan();
  const Span row = SpanOfRow(walk, index);
  return IsSpread(walk, row) ? NoSpan() : row;
}

template <typename Task>
__device__ void ReduceItem(const typename Task::Args& args, const Walk& walk, Item item,
                           BlockState& state) {
  using Partial = typename Task::Partial;
  const int team = threadIdx.x >> walk.lane_bits;
  const bool is_piece = item.index < walk.pieces;
  Share share;
  bool has_turns = false;
  if (is_piece) {
    const Span row = SpreadRowAt(walk, item.index);
    if (row.row < 0) return;
    const int start = item.index << walk.piece_bits;
    const bool is_first = item.index == FirstPiece(walk, row);
    if (threadIdx.x == 0) state.has_join |= is_first;
    share = ShareOf(
        {row.row, is_first ? row.begin : start, start + Min(row.end - start, 1 << walk.piece_bits)},
        walk);
  } else if (walk.deals_teams) {
    share = DealTeams(walk, RowOfItem(walk, item, threadIdx.x % kWarpSize), walk.rows_per_item);
  } else {
    const Span row = RowOfItem(walk, item, team);
    const bool is_long = row.end - row.begin > walk.longest_alone;
    share.span = is_long ? NoSpan() : row;
    if (item.team.lane == 0) state.shared[team] = is_long ? row : NoSpan();
    has_turns = __syncthreads_or(is_long);
  }

  // One loop for a team's first row and those that all take in turn, so that the task's code stands
  // once.
  const Task task(args, item.team);
#pragma unroll 1
  for (int turn = -1;;) {
    const Span span = share.span;
    Partial partial = task.Reduce(Max(span.row, 0), span.begin, span.end);
    MergeTeams(walk, share, partial);
    if (span.row >= 0 && item.team.has_column && share.rank == 0) {
      if (is_piece) {
        static_cast<Partial*>(walk.slots)[item.index * walk.columns + item.team.column] = partial;
      } else {
        task.Finish(span.row, partial);
      }
    }
    if (!has_turns) return;
    do ++turn;
    while (turn < walk.teams() && state.shared[turn].row < 0);
    if (turn == walk.teams()) break;
    share = ShareOf(state.shared[turn], walk);
  }
  __syncthreads();  // before the next item's spans
}

template <typename Task>
__device__ void JoinItem(const typename Task::Args& args, const Walk& walk, Item item) {
  using Partial = typename Task::Partial;
  constexpr int kBlockedTerms = 64;
  const Span row = SpreadRowAt(walk, item.index);
  if (row.row < 0 || item.index != FirstPiece(walk, row)) return;
  const Share share = ShareOf({row.row, item.index, LastPiece(walk, row) + 1}, walk);
  const Span pieces = share.span;
  const Partial* slots = static_cast<const Partial*>(walk.slots) + item.team.column;
  Partial total = Partial::Empty();
#pragma unroll 1
  for (int first = pieces.begin; item.team.has_column && first < pieces.end;
       first += kBlockedTerms) {
    Partial part = Partial::Empty();
#pragma unroll 2
    for (int piece = first; piece < Min(first + kBlockedTerms, pieces.end); ++piece) {
      part.Append(slots[piece * walk.columns]);
    }
    total.Append(part);
  }
  MergeTeams(walk, share, total);
  if (threadIdx.x < walk.lanes() && item.team.has_column) {
    Task(args, item.team).Finish(row.row, total);
  }
}

// In Phase::kBoth the launch is cooperative. Every block reports when its pieces are stored, and
// only those with a row to join wait for that.
template <typename Task>
__global__ __launch_bounds__(kBlockSize, Task::kBlocksPerMultiprocessor) void WalkRows(
    const __grid_constant__ typename Task::Args args, const __grid_constant__ Walk walk) {
  __shared__ BlockState state;
  if (walk.phase != Phase::kJoins) {
    if (threadIdx.x == 0) state.has_join = false;
#pragma unroll 1
    for (unsigned item = blockIdx.x;; item += gridDim.x) {
      const bool follows_pieces =
          item - walk.piece_items() < gridDim.x && item >= walk.piece_items();
      if (walk.phase == Phase::kBoth && follows_pieces) {
        const unsigned report = cooperative_groups::this_grid().barrier_arrive();
        if (threadIdx.x == 0) state.report = report;
      }
      if (item >= walk.items()) break;
      ReduceItem<Task>(args, walk, ItemAt(walk, item), state);
    }
    Task::ClearUnused(args, 0, OffsetAt(walk, 0));
    Task::ClearUnused(args, OffsetAt(walk, walk.rows), walk.entries);
    if (walk.phase == Phase::kRows || !__syncthreads_or(threadIdx.x == 0 && state.has_join)) return;
    cooperative_groups::this_grid().barrier_wait(threadIdx.x == 0 ? +state.report : 0);
  }
#pragma unroll 1
  for (unsigned item = blockIdx.x; item < walk.piece_items(); item += gridDim.x) {
    JoinItem<Task>(args, walk, ItemAt(walk, item));
  }
}

template <typename Task>
Status LaunchWalk(const typename Task::Args& args, int64_t entries, int64_t columns,
                  int least_lanes, Workspace workspace, cudaStream_t stream) {
  constexpr int kPartialBytes = sizeof(typename Task::Partial);
  Walk walk;
  JAXOPS_TRY(PlanWalk(args.target, entries, columns, least_lanes, kPartialBytes, workspace, walk));
  const auto grid_of = [&](int64_t blocks) {
    return Grid{blocks, walk.block_size() * kPartialBytes, walk.block_size(),
                walk.phase == Phase::kBoth};
  };
  int64_t resident = 0;
  if (walk.is_small && walk.pieces > 0) {
    JAXOPS_TRY(CountResidentBlocks(WalkRows<Task>, grid_of(1), resident));
  }
  if (resident > 0) {
    walk.phase = Phase::kBoth;
    return Launch(WalkRows<Task>, grid_of(Min<int64_t>(walk.items(), resident)), stream, args,
                  walk);
  }
  JAXOPS_TRY(Launch(WalkRows<Task>, grid_of(walk.items()), stream, args, walk));
  walk.phase = Phase::kJoins;
  return Launch(WalkRows<Task>, grid_of(walk.piece_items()), stream, args, walk);
}

}  // namespace jaxops::rows
