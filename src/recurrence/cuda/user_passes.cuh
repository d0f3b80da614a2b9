// The two passes of a user's cell. Exported programs hold the cell's source, so what it is given
// and what it may call are frozen. It is a struct with
//
//   kGates, kStates, kParameters, kHasSums
//   kSlopes, kLinks   how many values it saves in each of those arrays
//   Forward(f, parameter, state, input, product, next, saved)
//
// or, in place of Forward,
//
//   kKept
//   Prepare(f, parameter, saved, kept)   all that needs no gradient
//   Backward(f, parameter, kept, d_next, d_parameter, d_state, d_input, d_product)
//
// `f` has the members of Functions and UnitSums, and the rest are arrays of Real.
#pragma once

#include "recurrence/cuda/pass.cuh"
#include "recurrence/cuda/unit_sums.cuh"

namespace jaxops::recurrence {

// `kCarried` values go from step to step.
template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts, int kCarried>
class UserPass : public PassTypes<Cell, Math, kIsAligned, kTakesCuts> {
 public:
  using T = typename Math::Element;
  using Real = typename Math::Real;
  // The parameters follow what is carried.
  using State = recurrence::State<Real, kCarried + Cell::kParameters>;

  // By the whole block.
  __device__ UserPass(const Sweep& sweep, const Plan& plan, Seat seat)
      : f_{{}, {sweep, plan, seat}}, is_real_(cuda::Pinned<int>(seat.unit < sweep.units)) {}

  __device__ static State LoadState(const Sweep& sweep, StateArrays arrays, int64_t at) {
    State state;
    cuda::Each<kCarried + Cell::kParameters>([&](int i) {
      state.values[i] = i < kCarried
                            ? *At<Real>(arrays.h, i * sweep.StateSize() + at)
                            : *At<Real>(sweep.bias, (i - kCarried) * sweep.StateSize() + at);
    });
    return state;
  }

  __device__ static void StoreState(const Sweep& sweep, int64_t at, const State& state) {
    cuda::Each<kCarried>(
        [&](int i) { *At<Real>(sweep.final.h, i * sweep.StateSize() + at) = state.values[i]; });
  }

 protected:
  // A cell may take a sigmoid's logarithm or distance from 1, which 11 bits would not allow.
  using Activations = std::conditional_t<Math::kTensor, FineActivations, ExactActivations>;
  struct F : Functions<Real, Activations>,
             std::conditional_t<Cell::kHasSums, UnitSums, NoUnitSums> {};
  using Slopes = cuda::Vector<Real, Max(Cell::kSlopes, 1), kIsAligned>;
  using Links = cuda::Vector<Real, Max(Cell::kLinks, 1), kIsAligned>;
  static constexpr int kSaved = Max(Cell::kSlopes + Cell::kLinks, 1);

  // A unit's gates in an array of [steps, gates, hidden].
  class SpreadGates {
   public:
    __device__ SpreadGates(const void* array, int unit, int gate_offset = 0)
        : start_(cuda::Pinned(At<T>(array, gate_offset - unit * (Cell::kGates - 1)))) {}

    __device__ T* operator()(const Sweep& sweep, int64_t at, int gate) const {
      T* place = start_ + at * Cell::kGates + gate * sweep.hidden;
      __builtin_assume(__isGlobal(place));
      return place;
    }

   private:
    T* start_;
  };

  F f_;
  bool is_real_;
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class UserForward : public UserPass<Cell, Math, kIsAligned, kTakesCuts, Cell::kStates> {
  using Base = UserPass<Cell, Math, kIsAligned, kTakesCuts, Cell::kStates>;
  // A load fills a register, where halves side by side would have to wait to be packed.
  using Bits = std::conditional_t<sizeof(typename Base::T) == 8, uint64_t, uint32_t>;
  using Stored = std::conditional_t<sizeof(typename Base::T) == 2, uint16_t, Bits>;

 public:
  using Real = typename Base::Real;
  using State = typename Base::State;
  static constexpr bool kIsBackward = false;
  static constexpr int kRows = Cell::kGates;
  using Message = typename Base::One;
  struct Loaded {
    Bits gates[kRows];
  };
  struct Inputs {
    Real gates[kRows];
  };
  struct Outputs {
    Message message;
    Real saved[Base::kSaved];
  };

  __device__ UserForward(const Sweep& sweep, const Plan& plan, Seat seat)
      : Base(sweep, plan, seat),
        inputs_(sweep.inputs, seat.unit),
        // Eight neighbours share a sector, so each prefetches one gate.
        prefetched_(sweep.inputs, seat.unit, seat.unit % kUnitAlignment % kRows * sweep.hidden) {}

  __device__ void Prefetch(const Sweep& sweep, int64_t at) const {
    cuda::Prefetch(prefetched_(sweep, at, 0));
  }

  __device__ Loaded Load(const Sweep& sweep, int64_t at) const {
    Loaded loaded;
    cuda::Each<kRows>([&](int gate) {
      loaded.gates[gate] = *reinterpret_cast<const Stored*>(inputs_(sweep, at, gate));
    });
    return loaded;
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State&) const {
    Inputs inputs;
    cuda::Each<kRows>([&](int gate) {
      inputs.gates[gate] = Base::F::template BitsAs<typename Base::T>(Stored(loaded.gates[gate]));
    });
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State& state) const {
    Real old[Cell::kStates], own[kRows];
    cuda::Each<Cell::kStates>([&](int i) { old[i] = is_cut ? 0 : state.values[i]; });
    cuda::Each<kRows>([&](int i) { own[i] = is_cut ? 0 : product[i]; });
    Outputs outputs = {};
    Cell::Forward(this->f_, state.values + Cell::kStates, old, inputs.gates, own, state.values,
                  outputs.saved);
    // A unit of the padding may be NaN, which its weights of zero would pass on.
    outputs.message = Message::Filled(this->is_real_ ? state.values[0] : 0);
    return outputs;
  }

  __device__ static void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) {
    using Slopes = typename Base::Slopes;
    using Links = typename Base::Links;
    if constexpr (Cell::kSlopes > 0)
      Rounded<Slopes>(outputs.saved).Store(At<Slopes>(sweep.slopes, at));
    if constexpr (Cell::kLinks > 0)
      Rounded<Links>(outputs.saved + Cell::kSlopes).Store(At<Links>(sweep.links, at));
  }

 private:
  typename Base::SpreadGates inputs_, prefetched_;
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class UserBackward
    : public UserPass<Cell, Math, kIsAligned, kTakesCuts, Cell::kStates + Cell::kParameters> {
  static constexpr int kCarried = Cell::kStates + Cell::kParameters;
  using Base = UserPass<Cell, Math, kIsAligned, kTakesCuts, kCarried>;
  using One = typename Base::One;
  using Slopes = typename Base::Slopes;
  using Links = typename Base::Links;

 public:
  using Real = typename Base::Real;
  using State = typename Base::State;
  static constexpr bool kIsBackward = true;
  static constexpr int kRows = 1;
  using Message = typename Base::Gates;
  struct Loaded {
    Slopes slopes;
    Links links;
    One dy;
  };
  struct Inputs {
    Real kept[Max(Cell::kKept, 1)], dy;
  };
  struct Outputs {
    Message message;
    Real input_gradients[Cell::kGates];
  };

  __device__ UserBackward(const Sweep& sweep, const Plan& plan, Seat seat)
      : Base(sweep, plan, seat), input_gradients_(sweep.input_gradients, seat.unit) {}

  __device__ static void Prefetch(const Sweep& sweep, int64_t at) {
    if constexpr (Cell::kSlopes > 0) cuda::Prefetch(At<Slopes>(sweep.slopes, at));
    if constexpr (Cell::kLinks > 0) cuda::Prefetch(At<Links>(sweep.links, at));
    cuda::Prefetch(At<One>(sweep.inputs, at));
  }

  __device__ static Loaded Load(const Sweep& sweep, int64_t at) {
    return {Cell::kSlopes > 0 ? *At<Slopes>(sweep.slopes, at) : Slopes{},
            Cell::kLinks > 0 ? *At<Links>(sweep.links, at) : Links{}, *At<One>(sweep.inputs, at)};
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State& state) const {
    Real saved[Base::kSaved];
    cuda::Each<Cell::kSlopes>([&](int i) { saved[i] = loaded.slopes[i]; });
    cuda::Each<Cell::kLinks>([&](int i) { saved[Cell::kSlopes + i] = loaded.links[i]; });
    Inputs inputs = {.dy = loaded.dy[0]};
    Cell::Prepare(this->f_, state.values + kCarried, saved, inputs.kept);
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State& gradient) const {
    Real later[Cell::kStates], terms[Max(Cell::kParameters, 1)], d_product[Cell::kGates];
    cuda::Each<Cell::kStates>([&](int i) { later[i] = is_cut ? 0 : gradient.values[i]; });
    later[0] = (later[0] + inputs.dy) + (is_cut ? 0 : product[0]);
    Outputs outputs;
    Cell::Backward(this->f_, gradient.values + kCarried, inputs.kept, later, terms, gradient.values,
                   outputs.input_gradients, d_product);
    cuda::Each<Cell::kParameters>([&](int i) { gradient.values[Cell::kStates + i] += terms[i]; });
    outputs.message = Message::Of([&](int i) { return this->is_real_ ? d_product[i] : 0; });
    return outputs;
  }

  __device__ void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) const {
    cuda::Each<Cell::kGates>([&](int gate) {
      One::Filled(outputs.input_gradients[gate]).Store(input_gradients_(sweep, at, gate));
    });
  }

 private:
  typename Base::SpreadGates input_gradients_;
};

}  // namespace jaxops::recurrence
