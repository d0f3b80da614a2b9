// The special functions of `jax.lax` that CUDA lacks. They work in float64, and are not inlined.
#pragma once

#include <cmath>

#define JAXOPS_SPECIAL inline __attribute__((noinline)) double

namespace jaxops::loop {

constexpr double kPi = 3.14159265358979323846;
constexpr double kSeriesTolerance = 1e-16;
constexpr int kMostTerms = 2000;

// Hurwitz's zeta function: twelve terms of its sum, and Euler and Maclaurin's formula for the rest.
JAXOPS_SPECIAL Zeta(double s, double q) {
  const bool is_whole = s == floor(s);
  if (s == 1) return INFINITY;
  if (!(s > 1) || (q <= 0 && !is_whole)) return NAN;
  if (q <= 0 && q == floor(q)) return fmod(s, 2.) == 0 ? INFINITY : NAN;
  double sum = 0;
  for (int i = 0; i < kMostTerms && (i < 12 || q < 12); ++i) sum += pow(q++, -s);
  // B(2k) / (2k)!
  constexpr double kWeights[] = {1. / 12,         -1. / 720,     1. / 30240,
                                 -1. / 1209600,   1. / 47900160, -691. / 1307674368000,
                                 1. / 74724249600};
  const double last = pow(q, -s);
  double term = last * s / q;
  sum += last * q / (s - 1) + last / 2;
  for (int k = 0; k < 7; ++k) {
    sum += kWeights[k] * term;
    term *= (s + 2 * k + 1) * (s + 2 * k + 2) / (q * q);
  }
  return sum;
}

JAXOPS_SPECIAL Digamma(double x) {
  if (x <= 0 && x == floor(x)) return NAN;
  double sum = 0;
  if (x < 0) {  // psi(x) = psi(1 - x) - pi cot(pi x)
    sum = -kPi / tan(kPi * (x - rint(x)));
    x = 1 - x;
  }
  while (x < 16) sum -= 1 / x++;
  const double y = 1 / (x * x);
  const double tail = y * (1. / 12 - y * (1. / 120 - y * (1. / 252 - y * (1. / 240 - y / 132))));
  return sum + log(x) - 0.5 / x - tail;
}

JAXOPS_SPECIAL Polygamma(double n, double x) {
  if (n == 0) return Digamma(x);
  if (!(n > 0) || n != floor(n)) return NAN;
  return (fmod(n, 2.) == 0 ? -1 : 1) * exp(lgamma(n + 1)) * Zeta(n + 1, x);
}

// exp(-|x|) I(order, x), for order 0 or 1: the power series, or from 20 on the asymptotic one.
JAXOPS_SPECIAL ScaledBesselI(int order, double x) {
  const double size = fabs(x);
  const bool is_small = size < 20;
  double term = is_small ? exp(-size) * (order ? size / 2 : 1) : 1 / sqrt(2 * kPi * size);
  double sum = term;
  for (int k = 1; k < (is_small ? 60 : 30); ++k) {
    const double odd = 2 * k - 1;
    term *= is_small ? x * x / (4 * k * (k + order)) : (odd * odd - 4 * order) / (8 * k * size);
    sum += term;
  }
  return order ? copysign(sum, x) : sum;
}

// b(0) + a(1) / (b(1) + a(2) / (b(2) + ...)), by Lentz's method.
template <typename Numerator, typename Denominator>
double ContinuedFraction(Numerator a, Denominator b) {
  const auto nonzero = [](double x) { return x == 0 ? 1e-300 : x; };
  double value = nonzero(b(0)), upper = value, lower = 0;
  for (int k = 1; k < kMostTerms; ++k) {
    lower = 1 / nonzero(b(k) + a(k) * lower);
    upper = nonzero(b(k) + a(k) / upper);
    value *= upper * lower;
    if (!(fabs(upper * lower - 1) > 2 * kSeriesTolerance)) break;
  }
  return value;
}

// The regularized incomplete gamma function: its lower part P(a, x), or its upper part 1 - P(a, x).
JAXOPS_SPECIAL IncompleteGamma(double a, double x, bool is_upper) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0)) return NAN;
  if (x == 0) return is_upper;
  if (a == 0 || x == INFINITY) return !is_upper;
  const double scale = exp(a * log(x) - x - lgamma(a));
  if (x > a + 1) {
    const double upper = scale / ContinuedFraction([=](int k) { return k * (a - k); },
                                                   [=](int k) { return x + 2 * k + 1 - a; });
    return is_upper ? upper : 1 - upper;
  }
  double term = 1 / a, sum = term;
  for (int k = 1; k < 50 * kMostTerms && term > kSeriesTolerance * sum; ++k) {
    term *= x / (a + k);
    sum += term;
  }
  return is_upper ? 1 - scale * sum : scale * sum;
}

// The regularized incomplete beta function. Its fraction converges quickly below the mean.
JAXOPS_SPECIAL IncompleteBeta(double a, double b, double x) {
  const bool is_all_at_0 = a == 0 || b == INFINITY, is_all_at_1 = b == 0 || a == INFINITY;
  if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1) || (a == 0 && b == 0)) return NAN;
  if (x == 0 || x == 1) return x;
  if (is_all_at_0 || is_all_at_1) return is_all_at_0;
  const bool is_mirrored = x > (a + 1) / (a + b + 2);
  const double p = is_mirrored ? b : a, q = is_mirrored ? a : b, y = is_mirrored ? 1 - x : x;
  const auto numerator = [=](int k) {
    const int m = k / 2;
    return y * (k % 2 ? -(p + m) * (p + q + m) : m * (q - m)) / ((p + k - 1) * (p + k));
  };
  const double scale = exp(a * log(x) + b * log1p(-x) + lgamma(a + b) - lgamma(a) - lgamma(b));
  const double value = scale / (p * ContinuedFraction(numerator, [](int) { return 1.; }));
  return is_mirrored ? 1 - value : value;
}

}  // namespace jaxops::loop
