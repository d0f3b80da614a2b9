// One pass of a user's cell. Exported programs hold the cell's source, so what it is given and what
// it may call are frozen. The source is a struct with
//
//   kIsBackward, kGates, kParameters, kHasSums
//   kCarried          how many values go from step to step
//   kStates           how many of those, from the first, a cut makes zero
//   kSlopes, kLinks   how many residuals the forward pass saves in each of those arrays
//   Reads, Writes     its Streams
//   kKept
//   Prepare(f, parameter, read, kept)   all that needs no product and nothing that is carried
//   Step(f, parameter, kept, carried, product, next, message, written)
//
// The residuals follow the streams' values: forward in `written`, and backward in `read`. `f` has
// the members of Functions and UnitSums, and the other arguments are arrays of Real.
#pragma once

#include "recurrence/cuda/grid_sums.cuh"
#include "recurrence/cuda/pass.cuh"
#include "recurrence/cuda/streams.cuh"
#include "recurrence/cuda/unit_sums.cuh"

namespace jaxops::recurrence {

template <typename Cell, typename Math, bool kIsAligned, bool kTakesCuts, Path kPath>
class UserPass : public PassTypes<Cell, Math, kIsAligned, kTakesCuts> {
  using Types = PassTypes<Cell, Math, kIsAligned, kTakesCuts>;
  using Reads = typename Cell::Reads;
  using Writes = typename Cell::Writes;

 public:
  using Real = typename Math::Real;
  static constexpr bool kIsBackward = Cell::kIsBackward;
  static constexpr int kRows = kIsBackward ? 1 : Cell::kGates;
  using Message = std::conditional_t<kIsBackward, typename Types::Gates, typename Types::One>;
  // The parameters follow what is carried.
  using State = recurrence::State<Real, Cell::kCarried + Cell::kParameters>;

 private:
  static constexpr int kResiduals = Cell::kSlopes + Cell::kLinks;
  static constexpr int kMessageValues = kIsBackward ? Cell::kGates : 1;
  using Bits = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;
  using Slopes = cuda::Vector<Real, Max(Cell::kSlopes, 1), kIsAligned>;
  using Links = cuda::Vector<Real, Max(Cell::kLinks, 1), kIsAligned>;

  struct ForwardLoads {
    Bits streams[Max(Reads::kValues, 1)];
  };
  struct BackwardLoads {
    Slopes slopes;
    Links links;
    Bits streams[Max(Reads::kValues, 1)];
  };

 public:
  using Loaded = std::conditional_t<kIsBackward, BackwardLoads, ForwardLoads>;
  struct Inputs {
    Real kept[Max(Cell::kKept, 1)];
  };
  struct Outputs {
    Message message;
    Real written[Max(Writes::kValues + (kIsBackward ? 0 : kResiduals), 1)];
  };

  // By the whole block.
  __device__ UserPass(const Sweep& sweep, const Plan& plan, Seat seat)
      : f_{{}, {sweep, plan, seat}},
        is_real_(cuda::Pinned<int>(seat.unit < sweep.units)),
        reads_(sweep, sweep.reads, seat.unit),
        writes_(sweep, sweep.writes, seat.unit) {}

  __device__ static State LoadState(const Sweep& sweep, StateArrays arrays, int64_t at) {
    State state;
    cuda::Each<Cell::kCarried>(
        [&](int i) { state.values[i] = *At<Real>(arrays.h, i * sweep.StateSize() + at); });
    cuda::Each<Cell::kParameters>([&](int i) {
      state.values[Cell::kCarried + i] = *At<Real>(sweep.parameters, i * sweep.StateSize() + at);
    });
    return state;
  }

  __device__ static void StoreState(const Sweep& sweep, int64_t at, const State& state) {
    cuda::Each<Cell::kCarried>(
        [&](int i) { *At<Real>(sweep.final.h, i * sweep.StateSize() + at) = state.values[i]; });
  }

  __device__ void Prefetch(const Sweep& sweep, int64_t at) const {
    if constexpr (kIsBackward && Cell::kSlopes > 0) cuda::Prefetch(At<Slopes>(sweep.slopes, at));
    if constexpr (kIsBackward && Cell::kLinks > 0) cuda::Prefetch(At<Links>(sweep.links, at));
    reads_.Prefetch(sweep.reads, at);
  }

  __device__ Loaded Load(const Sweep& sweep, int64_t at) const {
    Loaded loaded = {};
    if constexpr (kIsBackward && Cell::kSlopes > 0) loaded.slopes = *At<Slopes>(sweep.slopes, at);
    if constexpr (kIsBackward && Cell::kLinks > 0) loaded.links = *At<Links>(sweep.links, at);
    reads_.Load(sweep, sweep.reads, at, loaded.streams);
    return loaded;
  }

  __device__ Inputs Prepare(const Loaded& loaded, const State& state) const {
    Real read[Reads::kValues + kResiduals + 1];
    Reads::Convert(loaded.streams, read);
    if constexpr (kIsBackward) {
      // The slopes may be padded, and a cell need not read them all.
      if constexpr (Cell::kSlopes > 1) cuda::KeepInRegisters(loaded.slopes);
      Real* const residuals = read + Reads::kValues;
      cuda::Each<Cell::kSlopes>([&](int i) { residuals[i] = loaded.slopes[i]; });
      cuda::Each<Cell::kLinks>([&](int i) { residuals[Cell::kSlopes + i] = loaded.links[i]; });
    }
    Inputs inputs = {};
    Cell::Prepare(f_, state.values + Cell::kCarried, read, inputs.kept);
    return inputs;
  }

  __device__ Outputs Step(const Inputs& inputs, const Real* product, bool is_cut,
                          State& state) const {
    Real carried[Cell::kCarried], received[kRows], message[kMessageValues];
    cuda::Each<Cell::kCarried>(
        [&](int i) { carried[i] = is_cut && i < Cell::kStates ? 0 : state.values[i]; });
    cuda::Each<kRows>([&](int i) { received[i] = is_cut ? 0 : product[i]; });
    Outputs outputs = {};
    Cell::Step(f_, state.values + Cell::kCarried, inputs.kept, carried, received, state.values,
               message, outputs.written);
    // A unit of the padding may be NaN, which its weights of zero would pass on.
    outputs.message = Message::Of([&](int i) { return is_real_ ? message[i] : 0; });
    return outputs;
  }

  __device__ void Store(const Sweep& sweep, int64_t at, const Outputs& outputs) const {
    writes_.Store(sweep, sweep.writes, at, outputs.written);
    const Real* const residuals = outputs.written + Writes::kValues;
    if constexpr (!kIsBackward && Cell::kSlopes > 0)
      Rounded<Slopes>(residuals).Store(At<Slopes>(sweep.slopes, at));
    if constexpr (!kIsBackward && Cell::kLinks > 0)
      Rounded<Links>(residuals + Cell::kSlopes).Store(At<Links>(sweep.links, at));
  }

 private:
  // A cell may take a sigmoid's logarithm or distance from 1, which 11 bits would not allow.
  using Activations = std::conditional_t<Math::kTensor, FineActivations, ExactActivations>;
  using Sums = std::conditional_t<kPath == Path::kGrid, GridSums, UnitSums>;
  struct F : Functions<Real, Activations>, std::conditional_t<Cell::kHasSums, Sums, NoUnitSums> {};

  F f_;
  bool is_real_;
  Reads reads_;
  Writes writes_;
};

}  // namespace jaxops::recurrence
