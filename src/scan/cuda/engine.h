// The scan engine's CUDA entry point.
#pragma once

#include <cuda_runtime.h>

#include "core/status.h"
#include "core/workspace.h"
#include "scan/contract.h"

namespace jaxops::scan {

Status Run(const Sweep& sweep, Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::scan
