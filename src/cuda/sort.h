#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/status.h"
#include "core/workspace.h"

namespace jaxops::cuda {

// A stable sort of pairs whose keys are in [0, max_key]. It overwrites its input, and repoints
// `keys` and `values` at the result. Index is int32_t or int64_t.
template <typename Index>
Status SortPairs(Index*& keys, Index*& values, int64_t count, int64_t max_key, Workspace& workspace,
                 cudaStream_t stream);

}  // namespace jaxops::cuda
