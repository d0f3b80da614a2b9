#pragma once

#include "core/status.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// What the current device can hold of a set of kernels at once. Zero for what it cannot run.
struct Capacity {
  int shared_bytes;                                    // of one block
  int cooperative_blocks;                              // of the grid kernel
  int clusters[kClusterKinds][kMaxClusterBlocks + 1];  // by their number of blocks
};

// All but the sharing kernel ask for more than they need, to have a multiprocessor to themselves.
inline int ClusterSharedBytes(const Kernels& kernels, const Capacity& capacity, int kind) {
  return Max(kernels.cluster_shared_bytes[kind],
             kind == kSharing ? 0 : capacity.shared_bytes / 2 + 1024);
}

// The first call for a device asks the driver, and lets the kernels use all of that capacity.
Status FindCapacity(const Kernels& kernels, Capacity& capacity);

}  // namespace jaxops::recurrence
