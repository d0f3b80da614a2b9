// The scan engine's FFI handlers. The other end is jaxops/_src/primitives/scan/ffi.py.
#pragma once

#include <vector>

#include "ffi/buffers.h"
#include "ffi/target.h"
#include "scan/contract.h"

namespace jaxops::scan {

struct Attributes {
  int32_t axis;
  bool reverse, is_constant;

  void ForEachField(auto visit) {
    visit("axis", axis);
    visit("reverse", reverse);
    visit("is_constant", is_constant);
  }
};

// Merges neighbouring axes along which `a` is broadcast, or is not.
inline Status ReadShapes(const Buffer& a, const Buffer& steps, int time_axis, Sweep& sweep) {
  const int rank = steps.dimensions().size();
  JAXOPS_TRY(CheckRank(a, rank));
  if (!InRange(time_axis, rank) || rank > kMaxAxes) return Status::Error("the axes do not fit");
  Factors& factors = sweep.a;
  sweep.outer = sweep.inner = 1;
  int64_t inside = 1;
  for (int axis = rank - 1, first_to_merge = 0; axis >= 0; --axis) {
    const int64_t size = steps.dimensions()[axis], of_a = a.dimensions()[axis];
    if (of_a != 1 && of_a != size) return Status::Error("the factors do not broadcast");
    const int64_t stride = of_a == 1 ? 0 : inside;
    inside *= of_a;
    if (axis == time_axis) {
      sweep.time = size, factors.time_stride = stride, first_to_merge = factors.rank;
    } else if (size > 1) {
      (axis < time_axis ? sweep.outer : sweep.inner) *= size;
      if (factors.rank > first_to_merge && !stride == !factors.strides[factors.rank - 1]) {
        factors.sizes[factors.rank - 1] *= size;
      } else {
        factors.sizes[factors.rank] = size, factors.strides[factors.rank++] = stride;
      }
    }
  }
  if (factors.rank == 0) factors.sizes[factors.rank++] = 1;
  return Status::Ok();
}

inline Status ToSweep(const Attributes& attributes, const Buffer& a, const Buffer& inputs,
                      const Buffer& start, const Buffer& outputs, Sweep& sweep) {
  const ffi::DataType type = inputs.element_type();
  sweep = {.dtype = type == ffi::C64 ? DType::kFloat32 : DType::kFloat64,
           .is_complex = type == ffi::C64 || type == ffi::C128,
           .reverse = attributes.reverse,
           .a = {.data = DataOrNull(a), .is_constant = attributes.is_constant},
           .inputs = DataOrNull(inputs),
           .outputs = DataOrNull(outputs),
           .start = DataOrNull(start)};
  if (!sweep.inputs) return Status::Error("there are no steps");
  JAXOPS_TRY(ReadShapes(a, inputs, attributes.axis, sweep));
  return sweep.is_complex ? Status::Ok() : ToDType(inputs, sweep.dtype);
}

template <typename Backend>
struct Handlers {
  using Context = typename Backend::Context;

  static Status Forward(Context context, const Attributes& attributes, Buffer a, Buffer b,
                        Buffer initial, Result h, Result workspace, Result last) {
    Sweep sweep;
    JAXOPS_TRY(ToSweep(attributes, a, b, initial, *h, sweep));
    sweep.final = DataOrNull(*last);
    return Backend::Run(sweep, ToWorkspace(*workspace), context);
  }

  static Status Backward(Context context, const Attributes& attributes, Buffer a, Buffer dh,
                         Buffer initial, Buffer h, Buffer d_last, Result db, Result d_initial,
                         Result da, Result summed_da, Result workspace) {
    Sweep sweep;
    JAXOPS_TRY(ToSweep(attributes, a, dh, d_last, *db, sweep));
    sweep.is_transposed = true, sweep.reverse = !attributes.reverse;
    sweep.states = DataOrNull(h);
    sweep.initial = DataOrNull(initial);
    sweep.final = DataOrNull(*d_initial);
    sweep.gradients = DataOrNull(*da);
    sweep.summed_gradients = DataOrNull(*summed_da);
    return Backend::Run(sweep, ToWorkspace(*workspace), context);
  }
};

template <typename Backend>
std::vector<Target> Targets() {
  return {MakeTarget<Backend, Handlers<Backend>::Forward>("jaxops_scan_forward"),
          MakeTarget<Backend, Handlers<Backend>::Backward>("jaxops_scan_backward")};
}

}  // namespace jaxops::scan
