// The recurrence engine's CUDA entry points.
#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"
#include "core/workspace.h"
#include "recurrence/contract.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// Only enqueues work on `stream`. The workspace may be empty: it takes aligned copies of the first
// message and the weights, without which a call that has them unaligned is slower.
Status Run(Sweep sweep, Workspace workspace, cudaStream_t stream);

// The same for a user's cell, whose kernel it compiles on first use.
Status Run(const UserSource& cell, Sweep sweep, Workspace workspace, cudaStream_t stream);

// Zero if the device, or this build, has no clusters.
Status MostClusterBlocks(int device, int& blocks);

Status KernelsFor(const Sweep& sweep, Kernels& kernels);

}  // namespace jaxops::recurrence
