// How a walk over rows is laid over blocks and threads. The walk itself is in walk.cuh.
#pragma once

#include "core/status.h"
#include "core/workspace.h"
#include "rows/contract.h"

namespace jaxops::rows {

// A team has at least as many lanes as it keeps entries in flight.
constexpr int kLeastTeamLanes = 8;

enum class Phase { kRows, kJoins, kBoth };

// An item is a chunk of columns of either a piece or some rows. Pieces come first.
struct Walk {
  IndexArray offsets;
  int rows;
  int entries;
  int64_t columns;    // one for each lane that has work
  int lane_bits;      // of a team
  int team_bits;      // of a block
  int longest_alone;  // of the rows that a team takes by itself
  int piece_bits;
  int pieces;
  int rows_per_item;
  int row_items;  // for each chunk
  unsigned chunks;
  FastDivisor index_of_item;
  bool is_small;
  bool deals_teams;  // by the rows' lengths, rather than one to each row
  Phase phase;
  void* slots;  // [pieces, columns] partial results

  JAXOPS_HOST_DEVICE int lanes() const { return 1 << lane_bits; }
  JAXOPS_HOST_DEVICE int teams() const { return 1 << team_bits; }
  JAXOPS_HOST_DEVICE int block_size() const { return teams() << lane_bits; }
  JAXOPS_HOST_DEVICE unsigned piece_items() const { return pieces * chunks; }
  JAXOPS_HOST_DEVICE unsigned items() const { return (pieces + row_items) * chunks; }
};

// Whether a reduction should walk its rows rather than take tiles.
bool IsBetterByRows(const MapArgs& args);

// `target` is addressed by offsets. It takes a slot of `partial_bytes` a column for each piece.
Status PlanWalk(const Side& target, int64_t entries, int64_t columns, int least_lanes,
                int partial_bytes, Workspace workspace, Walk& walk);

}  // namespace jaxops::rows
