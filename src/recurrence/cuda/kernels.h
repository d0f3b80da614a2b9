#pragma once

#include "core/status.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

enum class Precision { kFloat16, kBFloat16, kTf32, kFloat32, kFloat64 };

// Every kernel takes (Sweep, Plan, int): the first group of a grid launch, or the step.
template <Precision kPrecision>
struct KernelsAt {
  static Kernels Find(Cell cell, bool backward, bool has_cuts);
  // Those of any cell's kernels follow from its gates. The kernels themselves are null.
  static Kernels Sizes(int gates, bool backward);
};

// Calls `function` with a KernelsAt, and the name of its Math in math.cuh.
template <typename Function>
Status DispatchPrecision(const Sweep& sweep, Function function) {
  if (!IsFloat(sweep.dtype)) return Status::Error("there is no kernel for this dtype");
  if (sweep.dtype == DType::kFloat16) {
    function(KernelsAt<Precision::kFloat16>{}, "Float16Math");
  } else if (sweep.dtype == DType::kBFloat16) {
    function(KernelsAt<Precision::kBFloat16>{}, "BFloat16Math");
  } else if (sweep.dtype == DType::kFloat64) {
    function(KernelsAt<Precision::kFloat64>{}, "Float64Math");
  } else if (sweep.tf32) {
    function(KernelsAt<Precision::kTf32>{}, "Tf32Math");
  } else {
    function(KernelsAt<Precision::kFloat32>{}, "Float32Math");
  }
  return Status::Ok();
}

}  // namespace jaxops::recurrence
