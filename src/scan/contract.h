// What the scan engine computes: for each channel, along time,
//
//   plain        state = a * state + input     output = state
//   transposed   output = state + input        state = a * output
//
// The transpose runs the other way. A factor `a` of zero gives zero, whatever it multiplies.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace jaxops::scan {

constexpr int kMaxAxes = 16;

// Where each channel's factors are. Strides count elements, and are 0 where `a` is broadcast.
struct Factors {
  const void* data;
  bool is_constant;  // in time; it is then wide
  int64_t time_stride;
  // Of the channels, the innermost first. No axis spans both sides of time.
  int rank;
  int64_t sizes[kMaxAxes], strides[kMaxAxes];

  JAXOPS_HOST_DEVICE int64_t Locate(int64_t channel) const {
    int64_t at = 0;
    for (int axis = 0; axis + 1 < rank; ++axis) {
      const int64_t rest = channel / sizes[axis];
      at += (channel - rest * sizes[axis]) * strides[axis];
      channel = rest;
    }
    return at + channel * strides[rank - 1];
  }
};

// "Steps" are [outer, time, inner], and "channels" [outer, inner] and wide: float32 for halves.
struct Sweep {
  DType dtype;  // of a complex number's parts
  bool is_complex;
  bool is_transposed;
  bool reverse;
  int64_t outer, time, inner;  // none is 0

  Factors a;
  const void* inputs;  // steps
  void* outputs;       // steps
  const void* start;   // channels: the state before the first step. Null means zeros.
  void* final;         // channels: the state after the last, or null

  // For the transpose, where each may be null. The gradient of `a` is the output times the plain
  // sweep's state before that step: `states` shifted by one, or `initial`.
  const void* states;
  const void* initial;     // channels
  void* gradients;         // steps
  void* summed_gradients;  // channels

  JAXOPS_HOST_DEVICE int64_t channels() const { return outer * inner; }

  // In an array of steps, at time 0.
  JAXOPS_HOST_DEVICE int64_t Locate(int64_t channel) const {
    return channel + channel / inner * inner * (time - 1);
  }
};

}  // namespace jaxops::scan
