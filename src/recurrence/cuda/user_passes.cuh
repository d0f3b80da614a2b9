// The two passes of a user's cell. Exported programs hold the cell's source, so what it is given
// and what it may call are frozen. It is a struct with
//
//   kGates, kStates, kParameters, kHasSums
//   kOthers           how many states after the first it also gives at every step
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
  // A load fills a register, where halves side by side would have to wait to be packed.
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Stored = std::conditional_t<sizeof(T) == 2, uint16_t, Bits>;
  using Slopes = cuda::Vector<Real, Max(Cell::kSlopes, 1), kIsAligned>;
  using Links = cuda::Vector<Real, Max(Cell::kLinks, 1), kIsAligned>;
  static constexpr int kSaved = Max(Cell::kSlopes + Cell::kLinks, 1);

  static constexpr int kOthers = Max(Cell::kOthers, 1);

  // A unit's elements in an array of [steps, kCount, hidden].
  template <int kCount>
  class Spread {
   public:
    __device__ Spread(const void* array, int unit, int offset = 0) {
      if constexpr (kCount > 0) start_ = cuda::Pinned(At<T>(array, offset - unit * (kCount - 1)));
    }

    __device__ T* operator()(const Sweep& sweep, int64_t at, int which) const {
      T* place = start_ + at * kCount + which * sweep.hidden;
      __builtin_assume(__isGlobal(place));
      return place;
    }

    __device__ Bits Load(const Sweep& sweep, int64_t at, int which) const {
      return *reinterpret_cast<const Stored*>((*this)(sweep, at, which));
    }

    __device__ void Store(const Sweep& sweep, int64_t at, const Real* values) const {
      cuda::Each<kCount>(
          [&](int i) { cuda::Vector<T, 1>::Filled(values[i]).Store((*this)(sweep, at, i)); });
    }

   private:
    T* start_;
  };

  __device__ static Real FromBits(Bits bits) { return F::template BitsAs<T>(Stored(bits)); }

  F f_;
  bool is_real_;
};

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts>
class UserForward : public UserPass<Cell, Math, kIsAligned, kTakesCuts, Cell::kStates> {
  using Base = UserPass<Cell, Math, kIsAligned, kTakesCuts, Cell::kStates>;

 public:
  using Real = typename Base::Real;
  using State = typename Base::State;
  static constexpr bool kIsBackward = false;
  static constexpr int kRows = Cell::kGates;
  using Message = typename Base::One;
  struct Loaded {
    typename Base::Bits gates[kRows];
  };
  struct Inputs {
    Real gates[kRows];
  };
  struct Outputs {
    Message message;
    Real saved[Base::kSaved], others[Base::kOthers];
  };

  __device__ UserForward(const Sweep& sweep, const Plan& plan, Seat seat)
      : Base(sweep, plan, seat),
        others_(sweep.others, seat.unit),
        inputs_(sweep.inputs, seat.unit),
        // Eight neighbours share a sector, so each prefetches one gate.
        prefetched_(sweep.inputs, seat.unit, seat.unit % kUnitAlignment % kRows * sweep.hidden) {}

  __device__ void Prefetch(const Sweep& sweep, int64_t at) const {
    cuda::Prefetch(prefetched_(sweep, at, 0));
  }

  __device__ Loaded Load(const Sweep& sweep, int64_t at) const {
    Loaded loaded;
    cuda::Each<kRows>([&](int gate) { loaded.gates[gate] = inputs_.Load(sweep, at, gate); });
    return loaded;
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State&) const {
    Inputs inputs;
    cuda::Each<kRows>([&](int gate) { inputs.gates[gate] = Base::FromBits(loaded.gates[gate]); });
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
    cuda::Each<Cell::kOthers>([&](int i) { outputs.others[i] = state.values[1 + i]; });
    // A unit of the padding may be NaN, which its weights of zero would pass on.
    outputs.message = Message::Filled(this->is_real_ ? state.values[0] : 0);
    return outputs;
  }

  __device__ void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) const {
    using Slopes = typename Base::Slopes;
    using Links = typename Base::Links;
    others_.Store(sweep, at, outputs.others);
    if constexpr (Cell::kSlopes > 0)
      Rounded<Slopes>(outputs.saved).Store(At<Slopes>(sweep.slopes, at));
    if constexpr (Cell::kLinks > 0)
      Rounded<Links>(outputs.saved + Cell::kSlopes).Store(At<Links>(sweep.links, at));
  }

 private:
  typename Base::template Spread<Cell::kOthers> others_;
  typename Base::template Spread<Cell::kGates> inputs_, prefetched_;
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
    typename Base::Bits dy[1 + Cell::kOthers];
  };
  struct Inputs {
    Real kept[Max(Cell::kKept, 1)], dy[1 + Cell::kOthers];
  };
  struct Outputs {
    Message message;
    Real input_gradients[Cell::kGates];
  };

  __device__ UserBackward(const Sweep& sweep, const Plan& plan, Seat seat)
      : Base(sweep, plan, seat),
        others_(sweep.others, seat.unit),
        input_gradients_(sweep.input_gradients, seat.unit) {}

  __device__ void Prefetch(const Sweep& sweep, int64_t at) const {
    cuda::Each<Cell::kOthers>([&](int i) { cuda::Prefetch(others_(sweep, at, i)); });
    if constexpr (Cell::kSlopes > 0) cuda::Prefetch(At<Slopes>(sweep.slopes, at));
    if constexpr (Cell::kLinks > 0) cuda::Prefetch(At<Links>(sweep.links, at));
    cuda::Prefetch(At<One>(sweep.inputs, at));
  }

  __device__ Loaded Load(const Sweep& sweep, int64_t at) const {
    Loaded loaded = {Cell::kSlopes > 0 ? *At<Slopes>(sweep.slopes, at) : Slopes{},
                     Cell::kLinks > 0 ? *At<Links>(sweep.links, at) : Links{},
                     {*At<typename Base::Stored>(sweep.inputs, at)}};
    cuda::Each<Cell::kOthers>([&](int i) { loaded.dy[1 + i] = others_.Load(sweep, at, i); });
    return loaded;
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State& state) const {
    Real saved[Base::kSaved];
    cuda::Each<Cell::kSlopes>([&](int i) { saved[i] = loaded.slopes[i]; });
    cuda::Each<Cell::kLinks>([&](int i) { saved[Cell::kSlopes + i] = loaded.links[i]; });
    Inputs inputs = {};
    cuda::Each<1 + Cell::kOthers>([&](int i) { inputs.dy[i] = Base::FromBits(loaded.dy[i]); });
    Cell::Prepare(this->f_, state.values + kCarried, saved, inputs.kept);
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State& gradient) const {
    Real later[Cell::kStates], terms[Max(Cell::kParameters, 1)], d_product[Cell::kGates];
    cuda::Each<Cell::kStates>([&](int i) { later[i] = is_cut ? 0 : gradient.values[i]; });
    cuda::Each<1 + Cell::kOthers>([&](int i) { later[i] += inputs.dy[i]; });
    later[0] += is_cut ? 0 : product[0];
    Outputs outputs;
    Cell::Backward(this->f_, gradient.values + kCarried, inputs.kept, later, terms, gradient.values,
                   outputs.input_gradients, d_product);
    cuda::Each<Cell::kParameters>([&](int i) { gradient.values[Cell::kStates + i] += terms[i]; });
    outputs.message = Message::Of([&](int i) { return this->is_real_ ? d_product[i] : 0; });
    return outputs;
  }

  __device__ void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) const {
    input_gradients_.Store(sweep, at, outputs.input_gradients);
  }

 private:
  typename Base::template Spread<Cell::kOthers> others_;
  typename Base::template Spread<Cell::kGates> input_gradients_;
};

}  // namespace jaxops::recurrence
