#pragma once

#include "core/status.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// Of the current device. The first call asks the driver, and lets the kernels use all of it.
Status FindCapacity(const Kernels& kernels, Capacity& capacity);

}  // namespace jaxops::recurrence
