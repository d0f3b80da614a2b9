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
    const auto v0 = input[3] + product[3];
    const auto v1 = f.Sigmoid(v0);
    const auto v2 = input[1] + product[1];
    const auto v3 = f.Sigmoid(v2);
    const auto v4 = v3 * state[1];
    const auto v5 = input[0] + product[0];
    const auto v6 = f.Sigmoid(v5);
    const auto v7 = input[2] + product[2];
    const auto v8 = f.Tanh(v7);
    const auto v9 = v6 * v8;
    const auto v10 = v4 + v9;
    const auto v11 = v10 == v10;
    const auto v12 = f.Max(v10, option[0]);
    const auto v13 = f.Min(v12, option[1]);
    const auto v14 = v11 ? v13 : option[2];
    const auto v15 = f.Tanh(v14);
    const auto v16 = v1 * v15;
    const auto v17 = v14 != v10;
    const auto v18 = v8 * v6;
    const auto v19 = f.Constant(1.0) - v6;
    const auto v20 = v18 * v19;
    const auto v21 = v17 ? f.Constant(0.0) : v20;
    const auto v22 = state[1] * v3;
    const auto v23 = f.Constant(1.0) - v3;
    const auto v24 = v22 * v23;
    const auto v25 = v17 ? f.Constant(0.0) : v24;
    const auto v26 = v8 * v8;
    const auto v27 = f.Constant(1.0) - v26;
    const auto v28 = v6 * v27;
    const auto v29 = v17 ? f.Constant(0.0) : v28;
    const auto v30 = f.Constant(1.0) - v1;
    const auto v31 = v16 * v30;
    const auto v32 = v15 * v15;
    const auto v33 = f.Constant(1.0) - v32;
    const auto v34 = v1 * v33;
    const auto v35 = v17 ? f.Constant(0.0) : v3;
    const auto v36 = v35 > f.Constant(0.5);
    const auto v37 = v35 < f.Constant(1.0);
    const auto v38 = v36 & v37;
    const auto v39 = v35 - f.Constant(1.0);
    const auto v40 = v38 ? v39 : v35;
    next[0] = v16;
    next[1] = v14;
    slope[0] = v21;
    slope[1] = v25;
    slope[2] = v29;
    slope[3] = v31;
    link[0] = v34;
    link[1] = v40;
  }
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Backward(
      const F& f, const Real* slope, const Real* link, const Real* d_next, Real* d_state, Real* d_input, Real* d_product) {
    const auto v0 = d_next[0] * link[0];
    const auto v1 = d_next[1] + v0;
    const auto v2 = link[1] < f.Constant(0.0);
    const auto v3 = link[1] + f.Constant(1.0);
    const auto v4 = v2 ? v3 : link[1];
    const auto v5 = v1 * v4;
    const auto v6 = v1 * slope[0];
    const auto v7 = v1 * slope[1];
    const auto v8 = v1 * slope[2];
    const auto v9 = d_next[0] * slope[3];
    d_state[0] = f.Constant(0.0);
    d_state[1] = v5;
    d_input[0] = v6;
    d_input[1] = v7;
    d_input[2] = v8;
    d_input[3] = v9;
    d_product[0] = v6;
    d_product[1] = v7;
    d_product[2] = v8;
    d_product[3] = v9;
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
    const auto v0 = input[1] + product[1];
    const auto v1 = f.Sigmoid(v0);
    const auto v2 = f.Constant(1.0) - v1;
    const auto v3 = input[0] + product[0];
    const auto v4 = f.Sigmoid(v3);
    const auto v5 = product[2] + input[3];
    const auto v6 = v4 * v5;
    const auto v7 = input[2] + v6;
    const auto v8 = f.Tanh(v7);
    const auto v9 = v2 * v8;
    const auto v10 = v1 * state[0];
    const auto v11 = v9 + v10;
    const auto v12 = v8 * v8;
    const auto v13 = f.Constant(1.0) - v12;
    const auto v14 = v2 * v13;
    const auto v15 = v14 * v5;
    const auto v16 = v15 * v4;
    const auto v17 = f.Constant(1.0) - v4;
    const auto v18 = v16 * v17;
    const auto v19 = state[0] - v8;
    const auto v20 = v19 * v1;
    const auto v21 = v20 * v2;
    const auto v22 = v14 * v4;
    const auto v23 = v1 > f.Constant(0.5);
    const auto v24 = v1 < f.Constant(1.0);
    const auto v25 = v23 & v24;
    const auto v26 = v1 - f.Constant(1.0);
    const auto v27 = v25 ? v26 : v1;
    next[0] = v11;
    slope[0] = v18;
    slope[1] = v21;
    slope[2] = v14;
    link[0] = v22;
    link[1] = v27;
  }
  template <typename F, typename Real>
  JAXOPS_HOST_DEVICE static void Backward(
      const F& f, const Real* slope, const Real* link, const Real* d_next, Real* d_state, Real* d_input, Real* d_product) {
    const auto v0 = link[1] < f.Constant(0.0);
    const auto v1 = link[1] + f.Constant(1.0);
    const auto v2 = v0 ? v1 : link[1];
    const auto v3 = d_next[0] * v2;
    const auto v4 = d_next[0] * slope[0];
    const auto v5 = d_next[0] * slope[1];
    const auto v6 = d_next[0] * slope[2];
    const auto v7 = d_next[0] * link[0];
    d_state[0] = v3;
    d_input[0] = v4;
    d_input[1] = v5;
    d_input[2] = v6;
    d_product[0] = v4;
    d_product[1] = v5;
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
    const auto v0 = option[3] != f.Constant(0.0);
    const auto v1 = input[0] + product[0];
    const auto v2 = f.Tanh(v1);
    const auto v3 = v1 <= f.Constant(0.0);
    const auto v4 = v3 ? f.Constant(0.0) : v1;
    const auto v5 = v0 ? v4 : v2;
    const auto v6 = v2 * v2;
    const auto v7 = f.Constant(1.0) - v6;
    const auto v8 = v1 > f.Constant(0.0);
    const auto v9 = v8 ? f.Constant(1.0) : f.Constant(0.0);
    const auto v10 = v0 ? v9 : v7;
    next[0] = v5;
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
