// Migrates the cells in exports of format 2 to what user_pass.cuh takes. Such a cell has
//
//   kGates, kStates, kParameters, kHasSums, kSlopes, kLinks
//   kOthers   how many states after the first it also gives at every step
//   Forward(f, parameter, state, input, product, next, saved)
//
// or, in place of Forward,
//
//   kKept
//   Prepare(f, parameter, saved, kept)
//   Backward(f, parameter, kept, d_next, d_parameter, d_state, d_input, d_product)
//
// All its streams have the weights' element type, T.
#pragma once

#include "recurrence/cuda/streams.cuh"

namespace jaxops::recurrence {

template <typename Stored, typename T>
struct Format2Forward : Stored {
  static constexpr bool kIsBackward = false;
  static constexpr int kCarried = Stored::kStates, kKept = Stored::kGates;
  using Reads = Streams<ByUnit<T, Stored::kGates>>;
  using Writes =
      std::conditional_t<Stored::kOthers == 0, Streams<>, Streams<ByUnit<T, Stored::kOthers>>>;

  template <typename F, typename Real>
  __device__ static void Prepare(const F&, const Real*, const Real* read, Real* kept) {
    cuda::Each<kKept>([&](int i) { kept[i] = read[i]; });
  }

  template <typename F, typename Real>
  __device__ static void Step(const F& f, const Real* parameter, const Real* kept,
                              const Real* carried, const Real* product, Real* next, Real* message,
                              Real* written) {
    Stored::Forward(f, parameter, carried, kept, product, next, written + Stored::kOthers);
    cuda::Each<Stored::kOthers>([&](int i) { written[i] = next[1 + i]; });
    message[0] = next[0];
  }
};

template <typename Stored, typename T>
struct Format2Backward : Stored {
  static constexpr bool kIsBackward = true;
  static constexpr int kCarried = Stored::kStates + Stored::kParameters;
  static constexpr int kOutputs = 1 + Stored::kOthers;  // whose gradients are kept first
  static constexpr int kKept = kOutputs + Stored::kKept;
  using Reads = std::conditional_t<Stored::kOthers == 0, Streams<ByUnit<T, 1>>,
                                   Streams<ByUnit<T, 1>, ByUnit<T, Stored::kOthers>>>;
  using Writes = Streams<ByUnit<T, Stored::kGates>>;

  template <typename F, typename Real>
  __device__ static void Prepare(const F& f, const Real* parameter, const Real* read, Real* kept) {
    cuda::Each<kOutputs>([&](int i) { kept[i] = read[i]; });
    Stored::Prepare(f, parameter, read + kOutputs, kept + kOutputs);
  }

  template <typename F, typename Real>
  __device__ static void Step(const F& f, const Real* parameter, const Real* kept,
                              const Real* carried, const Real* product, Real* next, Real* message,
                              Real* written) {
    Real d_next[Stored::kStates], d_parameter[Max(Stored::kParameters, 1)];
    cuda::Each<Stored::kStates>([&](int i) { d_next[i] = carried[i]; });
    cuda::Each<kOutputs>([&](int i) { d_next[i] += kept[i]; });
    d_next[0] += product[0];
    Stored::Backward(f, parameter, kept + kOutputs, d_next, d_parameter, next, written, message);
    cuda::Each<Stored::kParameters>(
        [&](int i) { next[Stored::kStates + i] = carried[Stored::kStates + i] + d_parameter[i]; });
  }
};

}  // namespace jaxops::recurrence
