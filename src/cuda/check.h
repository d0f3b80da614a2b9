#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/status.h"

namespace jaxops::cuda {

inline Status Check(cudaError_t error) {
  if (error == cudaSuccess) return Status::Ok();
  return Status::Error(std::string("CUDA failed: ") + cudaGetErrorString(error));
}

}  // namespace jaxops::cuda
