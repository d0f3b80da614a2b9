// A second stream, for work that may run beside that of the first. A CUDA graph records it as a
// branch.
#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"

namespace jaxops::cuda {

// What is enqueued on `branch` from now on follows what `stream` holds so far.
Status Fork(cudaStream_t stream, cudaStream_t& branch);

// `stream` waits for the branch that this thread forked last on the current device.
Status Join(cudaStream_t stream);

}  // namespace jaxops::cuda
