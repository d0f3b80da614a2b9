// The recurrence engine's FFI handlers. The other end is jaxops/_src/primitives/recurrence/ffi.py.
//
// Target names, operands and attributes are stored in exported programs: to change one, add a
// target and keep the old.
#pragma once

#include <vector>

#include "core/arithmetic.h"
#include "ffi/buffers.h"
#include "ffi/target.h"
#include "recurrence/contract.h"

namespace jaxops::recurrence {

struct Attributes {
  int32_t cell, path;
  bool tf32, time_major, reverse;
  double clip_low, clip_high;
  bool clip_nan;
};

}  // namespace jaxops::recurrence

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jaxops::recurrence::Attributes, xla::ffi::StructMember<int32_t>("cell"),
    xla::ffi::StructMember<int32_t>("path"), xla::ffi::StructMember<bool>("tf32"),
    xla::ffi::StructMember<bool>("time_major"), xla::ffi::StructMember<bool>("reverse"),
    xla::ffi::StructMember<double>("clip_low"), xla::ffi::StructMember<double>("clip_high"),
    xla::ffi::StructMember<bool>("clip_nan"));

namespace jaxops::recurrence {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

inline StateArrays ToState(const Buffer& h, const Buffer& c) {
  return {DataOrNull(h), DataOrNull(c)};
}

// What the two passes have in common. `y` stands for y or its gradient.
inline Status ToSweep(const Attributes& attributes, const Buffer& y, const Buffer& weights,
                      const Buffer& lengths, StateArrays initial, StateArrays final, Sweep& sweep) {
  JAXOPS_TRY(CheckRank(y, 5));
  const auto sizes = y.dimensions();
  if (sizes[0] * sizes[1] * sizes[2] * sizes[3] > INT32_MAX) {
    return Status::Error("models x time x batch x directions must be under 2^31");
  }
  if (!InRange(attributes.cell, static_cast<int>(Cell::kRelu) + 1)) {
    return Status::Error("the cell is unknown. The program may be from a later jaxops");
  }
  if (lengths.element_type() != ffi::S32) return Status::Error("lengths must be int32");
  if (sizes[attributes.time_major ? 1 : 2] == 0) return Status::Error("there are no time steps");
  if (sizes[4] % kUnitAlignment != 0) return Status::Error("the hidden size is not padded");
  sweep = {.cell = static_cast<Cell>(attributes.cell),
           .tf32 = attributes.tf32,
           .clip = {attributes.clip_low, attributes.clip_high, attributes.clip_nan},
           .path = static_cast<Path>(attributes.path),
           .models = static_cast<int>(sizes[0]),
           .time = static_cast<int>(sizes[attributes.time_major ? 1 : 2]),
           .batch = static_cast<int>(sizes[attributes.time_major ? 2 : 1]),
           .directions = static_cast<int>(sizes[3]),
           .hidden = static_cast<int>(sizes[4]),
           .time_major = attributes.time_major,
           .reverse = attributes.reverse,
           .lengths = DataOrNull<int32_t>(lengths),
           .weights = DataOrNull(weights),
           .initial = initial,
           .final = final};
  return ToDType(y, sweep.dtype);
}

template <typename Backend>
struct Handlers {
  using Context = typename Backend::Context;

  static Status Forward(Context context, Buffer projected, Buffer weights, Buffer bias,
                        Buffer lengths, Buffer first_message, Buffer h0, Buffer c0, Result y,
                        Result slopes, Result links, Result h, Result c, Attributes attributes) {
    Sweep sweep;
    JAXOPS_TRY(ToSweep(attributes, *y, weights, lengths, ToState(h0, c0), ToState(*h, *c), sweep));
    sweep.inputs = DataOrNull(projected);
    sweep.messages = DataOrNull(*y);
    sweep.slopes = DataOrNull(*slopes);
    sweep.links = DataOrNull(*links);
    sweep.first_message = DataOrNull(first_message);
    sweep.bias = DataOrNull(bias);
    return Backend::Run(sweep, context);
  }

  static Status Backward(Context context, Buffer dy, Buffer slopes, Buffer links, Buffer weights,
                         Buffer lengths, Buffer dh, Buffer dc, Result input_gradients,
                         Result product_gradients, Result dh0, Result dc0, Attributes attributes) {
    Sweep sweep;
    JAXOPS_TRY(
        ToSweep(attributes, dy, weights, lengths, ToState(dh, dc), ToState(*dh0, *dc0), sweep));
    sweep.backward = true;
    sweep.inputs = DataOrNull(dy);
    sweep.messages = DataOrNull(*product_gradients);
    sweep.slopes = DataOrNull(slopes);
    sweep.links = DataOrNull(links);
    sweep.input_gradients = DataOrNull(*input_gradients);
    return Backend::Run(sweep, context);
  }
};

template <typename Backend>
std::vector<Target> Targets() {
  // Both take seven operands.
  // clang-format off
  const auto bind = [] {
    return ffi::Ffi::Bind().Ctx<typename Backend::ContextTag>()
        .template Arg<Buffer>().template Arg<Buffer>().template Arg<Buffer>().template Arg<Buffer>()
        .template Arg<Buffer>().template Arg<Buffer>().template Arg<Buffer>()
        .template Ret<Buffer>().template Ret<Buffer>().template Ret<Buffer>().template Ret<Buffer>();
  };
  return {
      MakeTarget<Handlers<Backend>::Forward>("jaxops_recurrence_forward",
          bind().template Ret<Buffer>().template Attr<Attributes>("options")),
      MakeTarget<Handlers<Backend>::Backward>("jaxops_recurrence_backward",
          bind().template Attr<Attributes>("options"))};
  // clang-format on
}

}  // namespace jaxops::recurrence
