// The two passes of the LSTM, the GRU and the RNN.
#pragma once

#include "recurrence/cells.h"
#include "recurrence/cuda/pass.cuh"

namespace jaxops::recurrence {

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
struct BuiltInTypes : PassTypes<Cell, Math, kIsAligned, kTakesCuts> {
  using Real = typename Math::Real;
  using State = recurrence::State<Real, Cell::kStates>;
  using Links = cuda::Vector<typename Math::Element, 2, kIsAligned>;
  using F = Functions<Real, typename Math::Activations>;

  __device__ static State LoadState(const Sweep&, StateArrays arrays, int64_t at) {
    State state = {*At<Real>(arrays.h, at)};
    if constexpr (Cell::kStates == 2) state.values[1] = *At<Real>(arrays.c, at);
    return state;
  }

  __device__ static void StoreState(const Sweep& sweep, int64_t at, State state) {
    *At<Real>(sweep.final.h, at) = state.values[0];
    if constexpr (Cell::kStates == 2) *At<Real>(sweep.final.c, at) = state.values[1];
  }
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class ForwardPass : public BuiltInTypes<Cell, Math, kIsAligned, kTakesCuts> {
  using Types = BuiltInTypes<Cell, Math, kIsAligned, kTakesCuts>;
  using Gates = typename Types::Gates;
  using Links = typename Types::Links;

 public:
  using Real = typename Types::Real;
  using State = typename Types::State;
  static constexpr bool kIsBackward = false;
  static constexpr int kRows = Cell::kGates;
  using Message = typename Types::One;
  using Loaded = Gates;
  struct Inputs {
    Real gates[Cell::kBiases];
  };
  struct Outputs {
    Message message;
    Real slopes[Cell::kGates], links[2];
  };

  // By the whole warp.
  __device__ ForwardPass(const Sweep& sweep, const Plan&, Seat seat)
      : is_real_(cuda::Pinned<int>(seat.unit < sweep.units)) {
    const int64_t at = int64_t{seat.layer} * sweep.hidden + Min(seat.unit, sweep.hidden - 1);
    cuda::Each<kOptions>([&](int i) { options_[i] = cuda::Pinned<Real>(sweep.Option(i)); });
    cuda::Each<Cell::kBiases>(
        [&](int i) { bias_[i] = cuda::Pinned(*At<Real>(sweep.bias, at * Cell::kBiases + i)); });
  }

  __device__ static void Prefetch(const Sweep& sweep, int64_t at) {
    cuda::Prefetch(At<Gates>(sweep.inputs, at));
  }

  __device__ static Loaded Load(const Sweep& sweep, int64_t at) {
    return *At<Gates>(sweep.inputs, at);
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State&) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < Cell::kBiases; ++i) {
      inputs.gates[i] = i < Cell::kGates && is_real_ ? bias_[i] + Real(loaded[i]) : bias_[i];
    }
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State& state) const {
    const State old = is_cut ? State{} : state;
    Real own[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      own[i] = is_real_ && !is_cut ? product[i] : -0.f;  // which adds nothing
    Outputs outputs;
    Cell::Forward(typename Types::F{}, options_, old.values, inputs.gates, own, state.values,
                  outputs.slopes, outputs.links);
    outputs.message = Rounded<Message>(state.values);
    return outputs;
  }

  __device__ static void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) {
    if (!sweep.slopes) return;
    Rounded<Gates>(outputs.slopes).Store(At<Gates>(sweep.slopes, at));
    if constexpr (Cell::kHasLinks) Rounded<Links>(outputs.links).Store(At<Links>(sweep.links, at));
  }

 private:
  bool is_real_;
  Real options_[kOptions], bias_[Cell::kBiases];
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class BackwardPass : public BuiltInTypes<Cell, Math, kIsAligned, kTakesCuts> {
  using Types = BuiltInTypes<Cell, Math, kIsAligned, kTakesCuts>;
  using One = typename Types::One;
  using Gates = typename Types::Gates;
  using Links = typename Types::Links;

 public:
  using Real = typename Types::Real;
  using State = typename Types::State;
  static constexpr bool kIsBackward = true;
  static constexpr int kRows = 1;
  using Message = Gates;
  struct Loaded {
    Gates slopes;
    Links links;
    One dy;
  };
  struct Inputs {
    Real slopes[Cell::kGates], links[2], dy;
  };
  struct Outputs {
    Message message;
    Gates input_gradients;
  };

  __device__ BackwardPass(const Sweep& sweep, const Plan&, Seat seat)
      : is_real_(cuda::Pinned<int>(seat.unit < sweep.units)) {}

  __device__ static void Prefetch(const Sweep& sweep, int64_t at) {
    cuda::Prefetch(At<Gates>(sweep.slopes, at));
    if constexpr (Cell::kHasLinks) cuda::Prefetch(At<Links>(sweep.links, at));
    cuda::Prefetch(At<One>(sweep.inputs, at));
  }

  __device__ static Loaded Load(const Sweep& sweep, int64_t at) {
    return {*At<Gates>(sweep.slopes, at), Cell::kHasLinks ? *At<Links>(sweep.links, at) : Links{},
            *At<One>(sweep.inputs, at)};
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State&) const {
    Inputs inputs = {.links = {loaded.links[0], loaded.links[1]}, .dy = loaded.dy[0]};
    cuda::Each<Cell::kGates>([&](int i) { inputs.slopes[i] = loaded.slopes[i]; });
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State& gradient) const {
    State later = is_cut ? State{} : gradient;
    const Real own = later.values[0] + inputs.dy;
    later.values[0] = is_real_ ? own + (is_cut ? 0 : product[0]) : 0;
    Real d_input[Cell::kGates], d_product[Cell::kGates];
    Cell::Backward(typename Types::F{}, inputs.slopes, inputs.links, later.values, gradient.values,
                   d_input, d_product);
    return {Rounded<Gates>(d_product), Rounded<Gates>(d_input)};
  }

  __device__ static void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) {
    if constexpr (Cell::kHasInputGradients) {
      outputs.input_gradients.Store(At<Gates>(sweep.input_gradients, at));
    }
  }

 private:
  bool is_real_;
};

}  // namespace jaxops::recurrence
