// A pass is what a thread does for one unit of one sequence in one step: everything but the
// product. Its Load and Prepare need no product, so a kernel can call them while it waits. Its
// Store writes all but the message. `at` counts units: in the state, or in the arrays with a row
// for each step.
#pragma once

#include <cstdint>

#include "cuda/pinned.cuh"
#include "cuda/thread.cuh"
#include "cuda/vector.cuh"
#include "recurrence/contract.h"
#include "recurrence/cuda/activations.cuh"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// A thread's cell. `layer` counts models and directions, and `unit` may be past the last.
struct Seat {
  int layer, unit;
  int sequence = 0;  // in its tile, on the cluster path
};

template <typename Values>
__device__ Values* At(const void* array, int64_t at) {
  return static_cast<Values*>(const_cast<void*>(array)) + at;
}

template <typename Values, typename Real>
__device__ Values Rounded(const Real* values) {
  return Values::Of([&](int i) { return values[i]; });
}

// Without `kIsAligned`, a pass reads and writes global memory an element at a time. Cuts
// cost a step instructions and registers, so the quickest kernels are also compiled without
// `kTakesCuts`.
template <typename CellType, typename MathType, bool kIsAligned, bool kTakesCuts>
struct PassTypes {
  static constexpr bool kHasCuts = kTakesCuts;
  using Cell = CellType;
  using Math = MathType;
  using T = typename Math::Element;
  using Real = typename Math::Real;
  using One = cuda::Vector<T, 1>;
  using Gates = cuda::Vector<T, Cell::kGates, kIsAligned>;

  // Sixteen bytes of the weights or of a message.
  __device__ static uint4 LoadOrZero(bool is_wanted, const void* address) {
    if constexpr (kIsAligned) return cuda::LoadOrZero(is_wanted, address);
    uint4 words = {};
    if (is_wanted) {
      const auto elements = cuda::Vector<T, sizeof(uint4) / sizeof(T), false>::Load(address);
      memcpy(&words, &elements, sizeof(words));
    }
    return words;
  }
};

template <typename Pass>
__device__ void StoreWithMessage(const Pass& pass, const Sweep& sweep, int64_t at,
                                 const typename Pass::Outputs& outputs) {
  *At<typename Pass::Message>(sweep.messages, at) = outputs.message;
  pass.Store(sweep, at, outputs);
}

}  // namespace jaxops::recurrence
