// The functions that a cell's code takes from the kernel.
//
// Sigmoid and tanh are on every step's critical path, so each precision gets the quickest form
// whose error is well under its own rounding.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "cuda/numeric.cuh"

namespace jaxops::recurrence {

// For bfloat16: one instruction, good to 11 bits.
struct CoarseActivations {
  __device__ static float Tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  __device__ static float Sigmoid(float x) { return fmaf(Tanh(0.5f * x), 0.5f, 0.5f); }
};

// For float16 and TF32: good to 17 bits.
struct FineActivations {
  // 1 / (1 + 2^x)
  __device__ static float Logistic(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;\n add.f32 %0, %0, 1.0;\n rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  __device__ static float Sigmoid(float x) { return Logistic(-1.44269504f * x); }
  __device__ static float Tanh(float x) {
    // Near 0 the general form cancels, and the series has converged.
    const float series = fmaf(x * x * x, -1.f / 3, x);
    const float general = fmaf(Logistic(2.88539008f * x), -2, 1);
    return fabsf(x) < 0.05f ? series : general;
  }
  __device__ static float Exp(float x) {
    asm("mul.f32 %0, %0, 1.44269504;\n ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  __device__ static float Log1p(float x) {
    const float series = fmaf(x * x, fmaf(x, fmaf(x, -0.25f, 1.f / 3), -0.5f), x);
    float general = 1 + x;
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(general));
    return fabsf(x) < 0.05f ? series : general * 0.693147181f;
  }
};

struct ExactActivations {
  __device__ static float Sigmoid(float x) { return __frcp_rn(1 + expf(-x)); }
  __device__ static float Tanh(float x) { return tanhf(x); }
  __device__ static double Sigmoid(double x) { return 1 / (1 + exp(-x)); }
  __device__ static double Tanh(double x) { return tanh(x); }
  template <typename Real>
  __device__ static Real Exp(Real x) {
    return exp(x);
  }
  template <typename Real>
  __device__ static Real Log1p(Real x) {
    return log1p(x);
  }
};

template <typename Real, typename Activations>
struct Functions : Activations {
  __device__ static Real Constant(double value) { return value; }

  // Both are NaN if either operand is.
  __device__ static Real Max(Real a, Real b) { return cuda::MaxOrNaN(a, b); }
  __device__ static Real Min(Real a, Real b) {
    if constexpr (sizeof(Real) == 4) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
    return b < a || b != b ? b : a;
  }

  // An explicit cast to a narrower type, and back.
  __device__ static Real RoundToFloat32(Real x) { return float(x); }
  __device__ static Real RoundToFloat16(Real x) { return float(__half(float(x))); }
  __device__ static Real RoundToBFloat16(Real x) { return float(__nv_bfloat16(float(x))); }

  template <typename To, typename From>
  __device__ static To BitsAs(From from) {
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
  }
};

}  // namespace jaxops::recurrence
