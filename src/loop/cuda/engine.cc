#include "loop/cuda/engine.h"

#include <string>

#include "cuda/compiled.h"

namespace jaxops::loop {

Status Run(const Launch& launch, cudaStream_t stream) {
  if (launch.blocks < 1 || launch.blocks > INT32_MAX) {
    return Status::Error("a loop kernel needs 1 to 2^31 - 1 blocks");
  }
  const void* kernel;
  JAXOPS_TRY(cuda::FindCompiled(std::string(launch.source), kernel));
  std::vector<void*> arguments;
  for (void* const& array : launch.arrays) arguments.push_back(const_cast<void**>(&array));
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(launch.blocks);
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = stream;
  return cuda::LaunchCompiled(&config, kernel, arguments.data());
}

}  // namespace jaxops::loop
