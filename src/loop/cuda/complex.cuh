// Complex numbers, under the names that the real functions have.
#pragma once

#include <cmath>

namespace jaxops::loop {

template <typename T>
struct Complex {
  Complex() = default;
  constexpr Complex(T real, T imaginary = 0) : re(real), im(imaginary) {}
  template <typename Other>
  explicit Complex(Complex<Other> z) : re(z.re), im(z.im) {}

  friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend Complex operator-(Complex z) { return {-z.re, -z.im}; }
  friend Complex operator*(Complex a, Complex b) {
    return {fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re)};
  }
  // Smith's method, which squares neither part of `b`.
  friend Complex operator/(Complex a, Complex b) {
    if (b.im == 0) return {a.re / b.re, a.im / b.re};
    if (fabs(b.re) < fabs(b.im)) a = TimesI(a), b = TimesI(b);
    const T ratio = b.im / b.re, scale = b.re + ratio * b.im;
    return {(a.re + ratio * a.im) / scale, (a.im - ratio * a.re) / scale};
  }
  friend bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
  // XLA orders by the real parts, and then by the imaginary ones.
  friend bool operator<(Complex a, Complex b) { return a.re == b.re ? a.im < b.im : a.re < b.re; }

  friend Complex TimesI(Complex z) { return {-z.im, z.re}; }
  friend T fabs(Complex z) { return hypot(z.re, z.im); }
  friend Complex Sign(Complex z) { return z == 0 ? z : z / fabs(z); }

  friend Complex exp(Complex z) {
    if (z.im == 0) return {exp(z.re), z.im};
    const T root = exp(z.re / 2);  // exp(re) may overflow where the result does not
    return {root * cos(z.im) * root, root * sin(z.im) * root};
  }
  friend Complex exp2(Complex z) { return exp(z * T(0.693147180559945309)); }
  friend Complex expm1(Complex z) {
    const T half_sine = sin(z.im / 2);  // cos(y) - 1 = -2 sin^2(y / 2)
    return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, exp(z).im};
  }
  friend Complex log(Complex z) { return {log(fabs(z)), atan2(z.im, z.re)}; }
  friend Complex log2(Complex z) { return log(z) * T(1.442695040888963407); }
  friend Complex log1p(Complex z) {
    if (fabs(z) > T(0.5)) return log(Complex(1 + z.re, z.im));
    return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
  }
  friend Complex sqrt(Complex z) {
    if (z == 0) return {0, z.im};
    const T larger = sqrt(fabs(z.re) / 2 + fabs(z) / 2), smaller = fabs(z.im) / (2 * larger);
    if (z.re >= 0) return {larger, copysign(smaller, z.im)};
    return {smaller, copysign(larger, z.im)};
  }
  friend Complex pow(Complex base, Complex power) {
    if (power == 0) return 1;
    return base == 0 && power.re > 0 ? Complex(0) : exp(power * log(base));
  }

  friend Complex sinh(Complex z) { return {sinh(z.re) * cos(z.im), cosh(z.re) * sin(z.im)}; }
  friend Complex cosh(Complex z) { return {cosh(z.re) * cos(z.im), sinh(z.re) * sin(z.im)}; }
  friend Complex tanh(Complex z) {
    if (fabs(z.re) < 20) return sinh(z) / cosh(z);
    return {copysign(T(1), z.re), 2 * sin(2 * z.im) * exp(-2 * fabs(z.re))};
  }
  friend Complex sin(Complex z) { return -TimesI(sinh(TimesI(z))); }
  friend Complex cos(Complex z) { return cosh(TimesI(z)); }
  friend Complex tan(Complex z) { return -TimesI(tanh(TimesI(z))); }

  // Kahan's forms, which keep the sides of the branch cuts: sqrt(1 - z) and sqrt(1 + z) stay apart.
  friend Complex asin(Complex z) {
    const Complex below = sqrt(Complex(1 - z.re, -z.im)), above = sqrt(Complex(1 + z.re, z.im));
    return {atan2(z.re, (below * above).re), asinh(below.re * above.im - below.im * above.re)};
  }
  friend Complex acos(Complex z) {
    const Complex below = sqrt(Complex(1 - z.re, -z.im)), above = sqrt(Complex(1 + z.re, z.im));
    return {2 * atan2(below.re, above.re), asinh(above.re * below.im - above.im * below.re)};
  }
  friend Complex atanh(Complex z) { return (log1p(z) - log1p(-z)) * T(0.5); }
  friend Complex atan(Complex z) { return -TimesI(atanh(TimesI(z))); }
  friend Complex asinh(Complex z) { return -TimesI(asin(TimesI(z))); }
  friend Complex acosh(Complex z) {
    const Complex angle = acos(z);
    return {fabs(angle.im), copysign(angle.re, z.im)};
  }

  T re, im;
};

}  // namespace jaxops::loop
