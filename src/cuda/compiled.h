// Kernels that are compiled while the program runs.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/status.h"

namespace jaxops::cuda {

// Gives a cubin or PTX for a compute capability such as 90. It is jaxops/_src/codegen/nvrtc.py.
using Compiler = Status (*)(const std::string& program, int capability, std::string& image);
void SetCompiler(Compiler compiler);

// The kernel `jaxops_main` of `program`, on the current device, where it then stays. It may use all
// the shared memory and the largest clusters that the device has.
Status FindCompiled(const std::string& program, const void*& kernel);

// As cudaLaunchKernelExC, for such a kernel.
Status LaunchCompiled(const cudaLaunchConfig_t* config, const void* kernel, void** arguments);

}  // namespace jaxops::cuda
