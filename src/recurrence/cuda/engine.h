// The recurrence engine's CUDA entry points.
#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"
#include "recurrence/contract.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// Only enqueues work on `stream`, and needs no workspace.
Status Run(const Sweep& sweep, cudaStream_t stream);

// Its steps, for those who want to see or choose the plan.
Status KernelsFor(const Sweep& sweep, Kernels& kernels);
Status Launch(const Sweep& sweep, const Kernels& kernels, const Plan& plan, cudaStream_t stream);

}  // namespace jaxops::recurrence
