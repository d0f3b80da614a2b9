#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"
#include "loop/contract.h"

namespace jaxops::loop {

Status Run(const Launch& launch, cudaStream_t stream);

}  // namespace jaxops::loop
