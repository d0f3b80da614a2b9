#pragma once

#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

enum class Precision { kFloat16, kBFloat16, kTf32, kFloat32, kFloat64 };

// Every kernel takes (Sweep, Plan, int): the first group of a grid launch, or the step.
template <Precision kPrecision>
Kernels FindKernels(Cell cell, bool backward, bool has_cuts);

}  // namespace jaxops::recurrence
