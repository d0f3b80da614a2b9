// Written by tools/write_cells.py from jaxops/_src/primitives/recurrence/cells.py. Do not edit.
// clang-format off
#pragma once

#include "core/arithmetic.h"

namespace jaxops::recurrence {

struct Lstm {
  static constexpr int kGates = 4;
  static constexpr int kStates = 2;
  static constexpr int kBiases = 4;
  static constexpr int kHasLinks = 1;
  static constexpr int kHasInputGradients = 0;
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Forward(
      const F& f, const Real* option, const Real* state, const Real* input, const Real* product, Real* next, Real* slope, Real* link) {
    const auto v0 = input[0] + product[0];
    const auto v1 = input[1] + product[1];
    const auto v2 = input[2] + product[2];
    const auto v3 = input[3] + product[3];
    const auto v4 = f.Sigmoid(v0);
    const auto v5 = f.Sigmoid(v1);
    const auto v6 = f.Tanh(v2);
    const auto v7 = f.Sigmoid(v3);
    const auto v8 = v5 * state[1];
    const auto v9 = v4 * v6;
    const auto v10 = v8 + v9;
    const auto v11 = v6 * v4;
    const auto v12 = f.Constant(1.0) - v4;
    const auto v13 = v11 * v12;
    const auto v14 = state[1] * v5;
    const auto v15 = f.Constant(1.0) - v5;
    const auto v16 = v14 * v15;
    const auto v17 = v6 * v6;
    const auto v18 = f.Constant(1.0) - v17;
    const auto v19 = v4 * v18;
    const auto v20 = v10 == v10;
    const auto v21 = f.Max(v10, option[0]);
    const auto v22 = f.Min(v21, option[1]);
    const auto v23 = v20 ? v22 : option[2];
    const auto v24 = v23 != v10;
    const auto v25 = v24 ? f.Constant(0.0) : v13;
    const auto v26 = v24 ? f.Constant(0.0) : v16;
    const auto v27 = v24 ? f.Constant(0.0) : v19;
    const auto v28 = v24 ? f.Constant(0.0) : v5;
    const auto v29 = f.Tanh(v23);
    const auto v30 = v7 * v29;
    const auto v31 = f.Constant(1.0) - v7;
    const auto v32 = v30 * v31;
    const auto v33 = v29 * v29;
    const auto v34 = f.Constant(1.0) - v33;
    const auto v35 = v7 * v34;
    const auto v36 = v28 > f.Constant(0.5);
    const auto v37 = v28 < f.Constant(1.0);
    const auto v38 = v36 & v37;
    const auto v39 = v28 - f.Constant(1.0);
    const auto v40 = v38 ? v39 : v28;
    next[0] = v30;
    next[1] = v23;
    slope[0] = v25;
    slope[1] = v26;
    slope[2] = v27;
    slope[3] = v32;
    link[0] = v35;
    link[1] = v40;
  }
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Backward(
      const F& f, const Real* slope, const Real* link, const Real* d_next, Real* d_state, Real* d_input, Real* d_product) {
    const auto v0 = d_next[0] * link[0];
    const auto v1 = d_next[1] + v0;
    const auto v2 = v1 * slope[0];
    const auto v3 = v1 * slope[1];
    const auto v4 = v1 * slope[2];
    const auto v5 = d_next[0] * slope[3];
    const auto v6 = link[1] < f.Constant(0.0);
    const auto v7 = link[1] + f.Constant(1.0);
    const auto v8 = v6 ? v7 : link[1];
    const auto v9 = v1 * v8;
    d_state[0] = f.Constant(0.0);
    d_state[1] = v9;
    d_input[0] = v2;
    d_input[1] = v3;
    d_input[2] = v4;
    d_input[3] = v5;
    d_product[0] = v2;
    d_product[1] = v3;
    d_product[2] = v4;
    d_product[3] = v5;
  }
};

struct Gru {
  static constexpr int kGates = 3;
  static constexpr int kStates = 1;
  static constexpr int kBiases = 4;
  static constexpr int kHasLinks = 1;
  static constexpr int kHasInputGradients = 1;
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Forward(
      const F& f, const Real* option, const Real* state, const Real* input, const Real* product, Real* next, Real* slope, Real* link) {
    const auto v0 = input[0] + product[0];
    const auto v1 = f.Sigmoid(v0);
    const auto v2 = input[1] + product[1];
    const auto v3 = f.Sigmoid(v2);
    const auto v4 = product[2] + input[3];
    const auto v5 = v1 * v4;
    const auto v6 = input[2] + v5;
    const auto v7 = f.Tanh(v6);
    const auto v8 = f.Constant(1.0) - v3;
    const auto v9 = v7 * v7;
    const auto v10 = f.Constant(1.0) - v9;
    const auto v11 = v8 * v10;
    const auto v12 = v11 * v4;
    const auto v13 = v12 * v1;
    const auto v14 = f.Constant(1.0) - v1;
    const auto v15 = v13 * v14;
    const auto v16 = state[0] - v7;
    const auto v17 = v16 * v3;
    const auto v18 = v17 * v8;
    const auto v19 = v8 * v7;
    const auto v20 = v3 * state[0];
    const auto v21 = v19 + v20;
    const auto v22 = v11 * v1;
    const auto v23 = v3 > f.Constant(0.5);
    const auto v24 = v3 < f.Constant(1.0);
    const auto v25 = v23 & v24;
    const auto v26 = v3 - f.Constant(1.0);
    const auto v27 = v25 ? v26 : v3;
    next[0] = v21;
    slope[0] = v15;
    slope[1] = v18;
    slope[2] = v11;
    link[0] = v22;
    link[1] = v27;
  }
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Backward(
      const F& f, const Real* slope, const Real* link, const Real* d_next, Real* d_state, Real* d_input, Real* d_product) {
    const auto v0 = d_next[0] * slope[0];
    const auto v1 = d_next[0] * slope[1];
    const auto v2 = d_next[0] * slope[2];
    const auto v3 = link[1] < f.Constant(0.0);
    const auto v4 = link[1] + f.Constant(1.0);
    const auto v5 = v3 ? v4 : link[1];
    const auto v6 = d_next[0] * v5;
    const auto v7 = d_next[0] * link[0];
    d_state[0] = v6;
    d_input[0] = v0;
    d_input[1] = v1;
    d_input[2] = v2;
    d_product[0] = v0;
    d_product[1] = v1;
    d_product[2] = v7;
  }
};

struct Rnn {
  static constexpr int kGates = 1;
  static constexpr int kStates = 1;
  static constexpr int kBiases = 1;
  static constexpr int kHasLinks = 0;
  static constexpr int kHasInputGradients = 0;
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Forward(
      const F& f, const Real* option, const Real* state, const Real* input, const Real* product, Real* next, Real* slope, Real* link) {
    const auto v0 = input[0] + product[0];
    const auto v1 = f.Tanh(v0);
    const auto v2 = v1 * v1;
    const auto v3 = f.Constant(1.0) - v2;
    const auto v4 = option[3] != f.Constant(0.0);
    const auto v5 = v0 <= f.Constant(0.0);
    const auto v6 = v5 ? f.Constant(0.0) : v0;
    const auto v7 = v4 ? v6 : v1;
    const auto v8 = v0 > f.Constant(0.0);
    const auto v9 = v8 ? f.Constant(1.0) : f.Constant(0.0);
    const auto v10 = v4 ? v9 : v3;
    next[0] = v7;
    slope[0] = v10;
  }
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Backward(
      const F& f, const Real* slope, const Real* link, const Real* d_next, Real* d_state, Real* d_input, Real* d_product) {
    const auto v0 = d_next[0] * slope[0];
    d_state[0] = f.Constant(0.0);
    d_input[0] = v0;
    d_product[0] = v0;
  }
};

}  // namespace jaxops::recurrence
