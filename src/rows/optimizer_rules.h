// The row-sparse optimizers' formulas, for one element. They stand again in
// jaxops/_src/primitives/rows/optimizer.py.
#pragma once

#include <cmath>

#include "rows/contract.h"

namespace jaxops::rows {

// The layout is stored in exported programs.
template <typename Real>
struct Settings {
  Real scale;          // of the gradient
  Real gradient_rate;  // how much of the gradient, and of Adam's mean, is in a step
  Real mean_rate;
  Real mean_share;  // of the new gradient in Adam's averages: 1 - b1 and 1 - b2
  Real square_share;
  Real eps;  // after the root, and under it
  Real eps_root;
};

// What to subtract from a parameter. Row-wise Adagrad adds to `square` before, once a row.
template <typename Real>
JAXOPS_HOST_DEVICE Real Change(Rule rule, const Settings<Real>& settings, Real gradient, Real& mean,
                               Real& square) {
  const Real step = settings.gradient_rate * gradient;
  if (rule == Rule::kSgd) return step;
  if (rule == Rule::kAdam) {
    mean += settings.mean_share * (gradient - mean);
    square += settings.square_share * (gradient * gradient - square);
    return (step + settings.mean_rate * mean) /
           (std::sqrt(square + settings.eps_root) + settings.eps);
  }
  if (rule == Rule::kAdagrad) square += gradient * gradient;
#ifdef __CUDA_ARCH__
  return step * (square > 0 ? rsqrt(square + settings.eps_root) : 0);
#else
  return step * (square > 0 ? 1 / std::sqrt(square + settings.eps_root) : 0);
#endif
}

}  // namespace jaxops::rows
