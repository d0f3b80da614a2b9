// One hidden unit's step and its transpose, for every path. The XLA form has the same formulas,
// in jaxops/_src/primitives/recurrence/cells.py.
//
// A forward step also yields its derivatives. Saving those, rather than the gates, leaves the
// backward step a few multiplications, and in half precision a saturated gate keeps its slope.
#pragma once

#include <math.h>

#include "core/arithmetic.h"

namespace jaxops::recurrence {

template <typename Real>
struct State {
  Real h, c;
};

template <typename Real, int kGates>
struct Derivatives {
  Real slopes[kGates];  // of the new state, in each gate's input
  Real link;            // LSTM: of h in c. GRU: of h in the candidate's recurrent product.
  Real keep;            // of the new state in the old one
};

// `keep` compounds over many steps, so near 1 what is stored is its distance from 1, negated.
template <typename Real>
JAXOPS_HOST_DEVICE Real EncodeKeep(Real keep) {
  return keep > 0.5f && keep < 1 ? keep - 1 : keep;
}

template <typename Real>
JAXOPS_HOST_DEVICE Real DecodeKeep(Real stored) {
  return stored < 0 ? stored + 1 : stored;
}

template <typename Real>
struct CellOptions {
  Real low, high;
  bool clips_nan;
  bool is_relu;
};

// NaN becomes the lower bound.
template <typename Real>
JAXOPS_HOST_DEVICE Real Clipped(Real value, const CellOptions<Real>& options) {
#ifdef __CUDA_ARCH__
  return fmin(fmax(value, options.low), options.high);
#else
  return Min(options.high, Max(options.low, value));
#endif
}

template <typename Real, int kGates>
struct GateGradients {
  Real input[kGates], product[kGates];
};

// In each cell, `F` gives Sigmoid and Tanh, and `input` is x's projection plus the biases. On a
// CPU, Forward's `Real` is a vector of units. Backward takes the gradient of the new h, and turns
// `gradient` from what later steps passed back into what this one does.
struct Lstm {
  static constexpr int kGates = 4, kBiases = 4;
  static constexpr bool kHasC = true, kHasLinks = true, kHasInputGradients = false;

  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static Derivatives<Real, 4> Forward(const Real* input, const Real* product,
                                                         const CellOptions<Real>& options,
                                                         State<Real>& state) {
    const auto gate = [&](int which) { return input[which] + product[which]; };
    const Real i = F::Sigmoid(gate(0)), f = F::Sigmoid(gate(1));
    const Real g = F::Tanh(gate(2)), o = F::Sigmoid(gate(3));
    const Real old = state.c, c = f * old + i * g;
    state.c = c == c || options.clips_nan ? Clipped(c, options) : c;
    const Real squashed = F::Tanh(state.c);
    state.h = o * squashed;

    const auto unclipped = [&](Real slope) { return state.c != c ? 0 : slope; };
    return {{unclipped(g * i * (1 - i)), unclipped(old * f * (1 - f)), unclipped(i * (1 - g * g)),
             state.h * (1 - o)},
            o * (1 - squashed * squashed),
            unclipped(f)};
  }

  template <typename Real>
  JAXOPS_HOST_DEVICE static GateGradients<Real, 4> Backward(const Derivatives<Real, 4>& d, Real dh,
                                                            State<Real>& gradient) {
    const Real dc = gradient.c + dh * d.link;
    gradient = {0, dc * d.keep};
    return {.product = {dc * d.slopes[0], dc * d.slopes[1], dc * d.slopes[2], dh * d.slopes[3]}};
  }
};

// The last bias is the candidate's recurrent one, which the reset gate multiplies.
struct Gru {
  static constexpr int kGates = 3, kBiases = 4;
  static constexpr bool kHasC = false, kHasLinks = true, kHasInputGradients = true;

  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static Derivatives<Real, 3> Forward(const Real* input, const Real* product,
                                                         const CellOptions<Real>&,
                                                         State<Real>& state) {
    const Real r = F::Sigmoid(input[0] + product[0]);
    const Real z = F::Sigmoid(input[1] + product[1]);
    const Real recurrent = product[2] + input[3];
    const Real n = F::Tanh(input[2] + r * recurrent), old = state.h;
    state.h = (1 - z) * n + z * old;

    const Real candidate = (1 - z) * (1 - n * n);
    return {{candidate * recurrent * r * (1 - r), (old - n) * z * (1 - z), candidate},
            candidate * r,
            z};
  }

  template <typename Real>
  JAXOPS_HOST_DEVICE static GateGradients<Real, 3> Backward(const Derivatives<Real, 3>& d, Real dh,
                                                            State<Real>& gradient) {
    const Real dr = dh * d.slopes[0], dz = dh * d.slopes[1];
    gradient.h = dh * d.keep;
    return {.input = {dr, dz, dh * d.slopes[2]}, .product = {dr, dz, dh * d.link}};
  }
};

struct Rnn {
  static constexpr int kGates = 1, kBiases = 1;
  static constexpr bool kHasC = false, kHasLinks = false, kHasInputGradients = false;

  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static Derivatives<Real, 1> Forward(const Real* input, const Real* product,
                                                         const CellOptions<Real>& options,
                                                         State<Real>& state) {
    const Real gate = input[0] + product[0];
    state.h = options.is_relu ? (gate <= 0 ? 0 : gate) : F::Tanh(gate);
    Derivatives<Real, 1> d = {};
    d.slopes[0] = options.is_relu ? (gate > 0 ? Real{} + 1 : Real{}) : 1 - state.h * state.h;
    return d;
  }

  template <typename Real>
  JAXOPS_HOST_DEVICE static GateGradients<Real, 1> Backward(const Derivatives<Real, 1>& d, Real dh,
                                                            State<Real>& gradient) {
    gradient.h = 0;
    return {.product = {dh * d.slopes[0]}};
  }
};

}  // namespace jaxops::recurrence
