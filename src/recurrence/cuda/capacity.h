#pragma once

#include "core/status.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// What the current device can hold of a set of kernels at once. Zero for what it cannot run.
struct Capacity {
  int shared_bytes;                     // of one block
  int multiprocessors;
  int cooperative_blocks;               // of the grid kernel
  int clusters[kMaxClusterBlocks + 1];  // by their number of blocks
};

// The first call for a device asks the driver, and lets the kernels use all of that capacity.
Status FindCapacity(const Kernels& kernels, Capacity& capacity);

}  // namespace jaxops::recurrence
