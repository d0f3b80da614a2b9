#pragma once

#include "core/status.h"

namespace jaxops::cuda {

// Whether the driver can load this build's kernels on `device`. It alone knows all the rules: of
// its own age, of architectures such as 90a, and of PTX from a newer compiler.
Status CheckDevice(int device);

}  // namespace jaxops::cuda
