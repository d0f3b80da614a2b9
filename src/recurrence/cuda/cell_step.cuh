// What a thread does for one unit of one sequence in one step, in each pass: everything but the
// product. Load and Prepare need no product, so a kernel can call them while it waits.
// `at` counts units in the arrays that have a row for each step.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/pinned.cuh"
#include "cuda/vector.cuh"
#include "recurrence/cells.h"
#include "recurrence/contract.h"

namespace jaxops::recurrence {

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
  using Links = cuda::Vector<T, 2, kIsAligned>;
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

  // `at` counts units in the state.
  __device__ static State<Real> LoadState(StateArrays arrays, int64_t at) {
    return {*At<Real>(arrays.h, at), Cell::kHasC ? *At<Real>(arrays.c, at) : 0};
  }

  __device__ static void StoreState(StateArrays arrays, int64_t at, State<Real> state) {
    *At<Real>(arrays.h, at) = state.h;
    if constexpr (Cell::kHasC) *At<Real>(arrays.c, at) = state.c;
  }
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class ForwardPass : public PassTypes<Cell, Math, kIsAligned, kTakesCuts> {
  using Types = PassTypes<Cell, Math, kIsAligned, kTakesCuts>;
  using Gates = typename Types::Gates;
  using Links = typename Types::Links;

 public:
  using Real = typename Types::Real;
  static constexpr bool kIsBackward = false;
  static constexpr int kRows = Cell::kGates;
  using Message = typename Types::One;
  using Loaded = Gates;
  struct Inputs {
    Real gates[Cell::kBiases];
  };
  struct Outputs {
    Message message;
    Derivatives<Real, Cell::kGates> derivatives;
  };

  // By the whole warp. `layer` counts models and directions, and `unit` may be past the last.
  __device__ ForwardPass(const Sweep& sweep, int layer, int unit)
      : options_{cuda::Pinned<Real>(sweep.clip.low), cuda::Pinned<Real>(sweep.clip.high),
                 sweep.clip.nan, sweep.cell == recurrence::Cell::kRelu},
        is_real_(cuda::Pinned<int>(unit < sweep.units)) {
    const int64_t at = int64_t{layer} * sweep.hidden + Min(unit, sweep.hidden - 1);
#pragma unroll
    for (int i = 0; i < Cell::kBiases; ++i) {
      bias_[i] = cuda::Pinned(*At<Real>(sweep.bias, at * Cell::kBiases + i));
    }
  }

  __device__ static void Prefetch(const Sweep& sweep, int64_t at) {
    cuda::Prefetch(At<Gates>(sweep.inputs, at));
  }

  __device__ static Loaded Load(const Sweep& sweep, int64_t at) {
    return *At<Gates>(sweep.inputs, at);
  }

  __device__ Inputs Prepare(const Loaded& loaded) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < Cell::kBiases; ++i) {
      inputs.gates[i] = i < Cell::kGates && is_real_ ? bias_[i] + Real(loaded[i]) : bias_[i];
    }
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State<Real>& state) const {
    if (is_cut) state = {};
    Real own[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      own[i] = is_real_ && !is_cut ? product[i] : -0.f;  // which adds nothing
    const auto derivatives =
        Cell::template Forward<typename Math::Activations>(inputs.gates, own, options_, state);
    return {Rounded<Message>(&state.h), derivatives};
  }

  // All but the message.
  __device__ static void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) {
    if (!sweep.slopes) return;
    Rounded<Gates>(outputs.derivatives.slopes).Store(At<Gates>(sweep.slopes, at));
    if constexpr (Cell::kHasLinks) {
      const Real links[] = {outputs.derivatives.link, EncodeKeep(outputs.derivatives.keep)};
      Rounded<Links>(links).Store(At<Links>(sweep.links, at));
    }
  }

 private:
  CellOptions<Real> options_;
  bool is_real_;
  Real bias_[Cell::kBiases];
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class BackwardPass : public PassTypes<Cell, Math, kIsAligned, kTakesCuts> {
  using Types = PassTypes<Cell, Math, kIsAligned, kTakesCuts>;
  using One = typename Types::One;
  using Gates = typename Types::Gates;
  using Links = typename Types::Links;

 public:
  using Real = typename Types::Real;
  static constexpr bool kIsBackward = true;
  static constexpr int kRows = 1;
  using Message = Gates;
  struct Loaded {
    Gates slopes;
    Links links;
    One dy;
  };
  struct Inputs {
    Derivatives<Real, Cell::kGates> derivatives;
    Real dy;
  };
  struct Outputs {
    Message message;
    Gates input_gradients;
  };

  __device__ BackwardPass(const Sweep& sweep, int, int unit)
      : is_real_(cuda::Pinned<int>(unit < sweep.units)) {}

  __device__ static void Prefetch(const Sweep& sweep, int64_t at) {
    cuda::Prefetch(At<Gates>(sweep.slopes, at));
    if constexpr (Cell::kHasLinks) cuda::Prefetch(At<Links>(sweep.links, at));
    cuda::Prefetch(At<One>(sweep.inputs, at));
  }

  __device__ static Loaded Load(const Sweep& sweep, int64_t at) {
    return {*At<Gates>(sweep.slopes, at), Cell::kHasLinks ? *At<Links>(sweep.links, at) : Links{},
            *At<One>(sweep.inputs, at)};
  }

  __device__ Inputs Prepare(const Loaded& loaded) const {
    Inputs inputs = {{.link = loaded.links[0], .keep = DecodeKeep<Real>(loaded.links[1])},
                     loaded.dy[0]};
#pragma unroll
    for (int i = 0; i < Cell::kGates; ++i) inputs.derivatives.slopes[i] = loaded.slopes[i];
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State<Real>& gradient) const {
    if (is_cut) gradient = {};
    const Real own = gradient.h + inputs.dy;
    const Real dh = is_real_ ? own + (is_cut ? 0 : product[0]) : 0;
    const auto gates = Cell::Backward(inputs.derivatives, dh, gradient);
    return {Rounded<Gates>(gates.product), Rounded<Gates>(gates.input)};
  }

  __device__ static void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) {
    if constexpr (Cell::kHasInputGradients) {
      outputs.input_gradients.Store(At<Gates>(sweep.input_gradients, at));
    }
  }

 private:
  bool is_real_;
};

template <typename Pass>
__device__ void StoreWithMessage(const Sweep& sweep, int64_t at,
                                 const typename Pass::Outputs& outputs) {
  *At<typename Pass::Message>(sweep.messages, at) = outputs.message;
  Pass::Store(sweep, at, outputs);
}

}  // namespace jaxops::recurrence
