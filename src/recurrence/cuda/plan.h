// How a sweep is laid out on the GPU.
//
// A group of blocks runs some sequences of one direction of one model. Each block owns `units`
// hidden units, and a thread runs the cell of one unit of one sequence. On the grid and step paths,
// a warp multiplies 16 units and one split of the sum.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "recurrence/contract.h"

namespace jaxops {
class Status;  // whose header NVRTC cannot read
}

namespace jaxops::recurrence {

// The shape of mma, and the bytes of a row that two of them take.
constexpr int kWarpUnits = 16;
constexpr int kTileSequences = 8;
constexpr int kChunkBytes = 64;
// With one block to a multiprocessor, this many warps get the most registers a thread can have.
constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// A persistent group alternates between two tiles, and works on one while the other's messages
// travel. More would hide nothing more.
constexpr int kMaxTiles = 2;
// On the cluster path a thread has one cell of a tile.
constexpr int kMaxClusterBlocks = 16;
constexpr int kMaxClusterUnits = kThreads / kTileSequences;

// The cluster kernels. The large one's weights take half of a multiprocessor's registers. The small
// one also comes with few enough registers for two blocks to share a multiprocessor.
enum ClusterKind { kSmall, kSharing, kLarge, kClusterKinds };
// The most that one sequence's h may take.
JAXOPS_HOST_DEVICE constexpr int StateBytes(ClusterKind kind) {
  return kind == kLarge ? 1024 : 512;
}
JAXOPS_HOST_DEVICE constexpr int Tiles(ClusterKind kind) { return kind == kLarge ? kMaxTiles : 1; }
// Independent sums that a warp needs to keep the tensor cores busy.
JAXOPS_HOST_DEVICE constexpr int Chains(ClusterKind kind) { return kind == kSharing ? 2 : 4; }

// A paired block has two boxes for the other's sums, 16 bytes of each thread, and their barriers.
constexpr int kInboxBytes = 2 * kThreads * 16 + 16;

// A cell that sums over its units has two boxes for 16 bytes of each sequence and 8 units, and
// their barriers. They end a cluster's shared memory.
constexpr int kUnitSumsBoxBytes =
    kMaxClusterBlocks * kMaxClusterUnits / kUnitAlignment * kTileSequences * 16;
constexpr int kUnitSumsBytes = 2 * kUnitSumsBoxBytes + 128;

// On the grid path it has two boxes of four words for each sequence and 16 units.
constexpr int kGridSumsWords = 8;

// What the grid path fills the messages with before it starts.
constexpr int kUnwrittenByte = 0xff;

struct GridKernelShape {
  const void* kernel;
  int rows;             // of fragments, that a warp multiplies by each chunk
  int register_chunks;  // that a warp keeps in registers
  int burst;            // chunks that a warp multiplies without a branch
};

// The kernels for one cell, pass and precision, and the sizes that they were compiled with.
struct Kernels {
  const void* cluster[kClusterKinds];  // null where there is none
  GridKernelShape grid[2];             // with single blocks, and with pairs
  const void* step;
  const void* unaligned_step;  // for arrays that are not aligned to 16 bytes
  int rows;                    // of weights, for each unit
  int message_bytes;           // for each unit
  int sum_bytes;               // of a unit's partial sums
  int step_tiles;              // that a block of the step path serves with one read of weights
  int cluster_shared_bytes[kClusterKinds];
  bool tensor;
};

// What a device can hold of a set of kernels at once. Zero for what it cannot run.
struct Capacity {
  int shared_bytes;                                    // of one block
  int cooperative_blocks[2];                           // of each grid kernel
  int clusters[kClusterKinds][kMaxClusterBlocks + 1];  // by their number of blocks
};

// All but the sharing kernel ask for more than they need, to have a multiprocessor to themselves.
inline int ClusterSharedBytes(const Kernels& kernels, const Capacity& capacity, int kind) {
  return Max(kernels.cluster_shared_bytes[kind],
             kind == kSharing ? 0 : capacity.shared_bytes / 2 + 1024);
}

// In units, between two sequences' partial sums. It spreads a warp's stores over the banks.
JAXOPS_HOST_DEVICE constexpr int SumsPitch(int units, int rows) {
  return units + (rows == 1 ? 4 : 1);
}

struct Plan {
  Path path;
  const void* kernel;
  bool is_compiled_late;  // for a user's cell
  ClusterKind kind;
  bool is_paired;        // on the grid path: see grid_pairs.cuh
  int units, blocks;     // of a block, and of a group
  int splits, chunks;    // of the sum, and of a split
  int shared_chunks;     // of a split, whose weights are in shared memory
  int tiles, sequences;  // of a group, and of a tile
  int parts;             // groups that share the batch
  int64_t groups;
  int64_t resident_groups;  // that the device runs at once
  int64_t roomy_groups;     // on the grid path: that it runs at once beside a collective

  int shared_bytes;
  // The grid path's offsets in shared memory, which starts with the first buffer of partial sums.
  int other_sums, outbox, inbox, weights;
};

// A cluster of one block may not use st.async, so a lone block gets a companion that exits at once.
JAXOPS_HOST_DEVICE constexpr int ClusterBlocks(const Plan& plan) { return Max(plan.blocks, 2); }

// The quickest layout that fits `capacity`, on `sweep.path` unless that is kAuto.
Status ChoosePlan(const Sweep& sweep, const Kernels& kernels, const Capacity& capacity, Plan& plan);

}  // namespace jaxops::recurrence
