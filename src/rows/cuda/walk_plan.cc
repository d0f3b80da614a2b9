// The size heuristics of a walk. They depend on shapes alone, so the order of a sum does too.
#include "rows/cuda/walk_plan.h"

#include <bit>

#include "cuda/room.h"
#include "rows/cuda/grouping.h"

namespace jaxops::rows {
namespace {

constexpr int kMostTeamLanes = 32;

// So few rounds of blocks that latency, not traffic, takes the time.
bool IsSmall(int64_t entries, int64_t rows, int64_t columns) {
  constexpr int64_t kMostLoads = 1 << 21, kMostThreads = kMostLoads / 4;
  const int64_t lanes = Max<int64_t>(columns, kLeastTeamLanes);
  return entries <= kMostLoads / lanes && rows <= kMostThreads / lanes;
}

}  // namespace

bool IsBetterByRows(const MapArgs& args) {
  const Shape& shape = args.shape;
  if (args.target.addressing != Addressing::kOffsets ||
      NeedsWideGrouping(Max(shape.entries, shape.heads), args.target.rows, args.source.rows)) {
    return false;
  }
  // Tiles stage one weight for each entry, so they would pass over the entries for each head.
  if (args.weights && shape.heads > 1) return true;
  const int vector_size = 16 / ByteWidth(args.dtype);
  const int64_t in_row = shape.row_size() / (shape.row_size() % vector_size ? 1 : vector_size);
  return IsSmall(shape.entries, args.target.rows, shape.outer * in_row);
}

Status PlanWalk(const Side& target, int64_t entries, int64_t columns, int least_lanes,
                int partial_bytes, Workspace workspace, Walk& walk) {
  // A call that fits an H100 in one round of blocks, with teams to spare, lasts as long as its
  // longest row. Narrow teams give that the most helpers.
  constexpr int kSmallBlock = 256, kBlocksInRound = 3 * cuda::LeavingRoom(132);
  const bool is_small = IsSmall(entries, target.rows, columns);
  const int narrow = Max(least_lanes, kLeastTeamLanes);
  const bool deals_teams =
      is_small && target.rows * RoundUp(columns, narrow) <= kBlocksInRound * kSmallBlock * 3 / 4;
  const int lanes = deals_teams
                        ? narrow
                        : std::bit_ceil<uint64_t>(Clamp(columns, kLeastTeamLanes, kMostTeamLanes));
  // A block lasts as long as its longest row, so in a large call it has few. In a small one, many
  // teams finish a long row sooner.
  walk = {.offsets = target.index,
          .rows = static_cast<int>(target.rows),
          .entries = static_cast<int>(entries),
          .columns = columns,
          .lane_bits = std::countr_zero<unsigned>(lanes),
          .team_bits = std::countr_zero<unsigned>((is_small ? kSmallBlock : 64) / lanes),
          .longest_alone = 64,
          .is_small = is_small,
          .deals_teams = deals_teams};

  // A team's share of a piece is also the longest chain of additions, give or take a half.
  const int64_t share = is_small ? 32 : 128;
  const int64_t most_pieces =
      Max<int64_t>(workspace.bytes_left() - Workspace::kAlignment, 0) / (columns * partial_bytes);
  const int64_t piece = Max(share * walk.teams(), CeilDiv(entries, Max<int64_t>(most_pieces, 1)));
  walk.piece_bits = std::bit_width<uint64_t>(piece - 1);
  const int64_t pieces = CeilDiv(entries, int64_t{1} << walk.piece_bits);
  walk.pieces = pieces > 1 ? pieces : 0;
  const int64_t chunks = CeilDiv(columns, lanes);
  if (deals_teams) {
    const int64_t free_blocks = Max<int64_t>(kBlocksInRound / chunks - walk.pieces, 1);
    walk.rows_per_item = Clamp(CeilDiv(target.rows, free_blocks), 1, walk.teams() * 3 / 4);
  } else {
    // Rows that a block takes in turn are better given to several blocks.
    walk.rows_per_item = CeilDiv(entries, target.rows) > walk.longest_alone ? 1 : walk.teams();
  }
  walk.row_items = CeilDiv(target.rows, walk.rows_per_item);
  if (walk.piece_bits > 30 || (int64_t{walk.pieces} + walk.row_items) * chunks > INT32_MAX) {
    return Status::Error("the call needs more than 2^31 CUDA blocks");
  }
  walk.chunks = chunks, walk.index_of_item = FastDivisor(chunks);
  char* slots;
  JAXOPS_TRY(workspace.Take(walk.pieces * columns * partial_bytes, slots));
  walk.slots = slots;
  return Status::Ok();
}

}  // namespace jaxops::rows
