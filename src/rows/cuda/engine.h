// The row engine's CUDA entry points. They only enqueue work on `stream`.
#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"
#include "core/workspace.h"
#include "rows/atomic_sum.h"
#include "rows/attention.h"
#include "rows/contract.h"
#include "rows/ties.h"

namespace jaxops::rows {

Status Run(const MapArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const AtomicSumArgs& args, cudaStream_t stream);
Status Run(const DotArgs& args, cudaStream_t stream);
Status Run(const SortArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const StartsArgs& args, cudaStream_t stream);
Status Run(const AttentionArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const AttentionGradientArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const CountedExtremumArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const TiedSumArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const DuplicatesArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const StepArgs& args, Workspace workspace, cudaStream_t stream);
Status Run(const OffsetsArgs& args, Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::rows
