// The arithmetic of a step, for real and complex numbers. On a CPU, `Real` is a vector.
#pragma once

#include "core/arithmetic.h"

namespace jaxops::scan {

template <typename Real>
struct Complex {
  Real re, im;

  friend JAXOPS_HOST_DEVICE Complex operator+(Complex x, Complex y) {
    return {x.re + y.re, x.im + y.im};
  }
  friend JAXOPS_HOST_DEVICE Complex operator*(Complex x, Complex y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
  }
};

// What `a` multiplies: `value`, or nothing at a reset.
template <typename Real>
JAXOPS_HOST_DEVICE Real Kept(Real a, Real value) {
  return a == 0 ? Real{} : value;
}

template <typename Real>
JAXOPS_HOST_DEVICE Complex<Real> Kept(Complex<Real> a, Complex<Real> value) {
  const auto is_reset = a.re == 0 && a.im == 0;
  return {is_reset ? Real{} : value.re, is_reset ? Real{} : value.im};
}

// Returns the output.
template <bool kIsTransposed, typename Number>
JAXOPS_HOST_DEVICE Number Step(Number a, Number input, Number& state) {
  if constexpr (!kIsTransposed) return state = a * Kept(a, state) + input;
  const Number output = state + input;
  state = a * Kept(a, output);
  return output;
}

}  // namespace jaxops::scan
