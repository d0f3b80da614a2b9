// The body of every kernel. `argument` is the first group of a grid launch, or the step.
#pragma once

#include "recurrence/cuda/cluster_backward.cuh"
#include "recurrence/cuda/cluster_forward.cuh"
#include "recurrence/cuda/grid.cuh"
#include "recurrence/cuda/step.cuh"

namespace jaxops::recurrence {

template <typename Pass, ClusterKind kKind>
using ClusterLoop = std::conditional_t<Pass::kIsBackward, ClusterBackward<Pass, kKind>,
                                       ClusterForward<Pass, kKind>>;

// A grid kernel that knows its `kTiles` compiles sooner, and may spill less.
template <typename Pass, Path kPath, ClusterKind kKind, bool kIsPaired, int kTiles = 0>
__device__ void RunLoop(const Sweep& sweep, const Plan& plan, int argument) {
  if constexpr (kPath == Path::kCluster) {
    const bool has_companion = plan.blocks < ClusterBlocks(plan);
    if (has_companion && blockIdx.x % 2) return;
    const Group group(sweep, plan, 0, blockIdx.x >> has_companion);
    ClusterLoop<Pass, kKind>(sweep, plan, group).Run(sweep, plan, group);
  } else if constexpr (kPath == Path::kGrid) {
    const Group group(sweep, plan, argument);
    GridLoop<Pass, kIsPaired>(sweep, plan, group).Run(kTiles ? kTiles : plan.tiles);
  } else {
    RunStep<Pass>(sweep, plan, argument);
  }
}

}  // namespace jaxops::recurrence
