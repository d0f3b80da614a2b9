// The recurrence engine's FFI handlers. The other end is jaxops/_src/primitives/recurrence/ffi.py.
#pragma once

#include <cmath>
#include <vector>

#include "ffi/buffers.h"
#include "ffi/target.h"
#include "recurrence/contract.h"

namespace jaxops::recurrence {

struct Options {
  Cell cell;
  Path path;
  bool tf32, time_major, reverse;
  Clip clip = {-INFINITY, INFINITY, false};
  int32_t padded_units;

  void ForEachField(auto visit) {
    visit("cell", cell, Cell::kRelu);
    visit("path", path, Path::kStep);
    visit("tf32", tf32);
    visit("time_major", time_major);
    visit("reverse", reverse);
    visit("clip_low", clip.low);
    visit("clip_high", clip.high);
    visit("clip_nan", clip.nan);
    visit("padded_units", padded_units);
  }
};

struct Attributes {
  Options options;

  void ForEachField(auto visit) { visit("options", options); }
};

inline StateArrays ToState(const Buffer& h, const Buffer& c) {
  return {DataOrNull(h), DataOrNull(c)};
}

// What the two passes have in common. `y` is any array whose first axes are [steps, hidden].
inline Status ToSweep(const Options& options, const Buffer& y, const Buffer& weights,
                      const Buffer& lengths, const Buffer& cuts, StateArrays initial,
                      StateArrays final, Sweep& sweep) {
  const auto sizes = y.dimensions();
  if (sizes[0] * sizes[1] * sizes[2] * sizes[3] > INT32_MAX) {
    return Status::Error("models x time x batch x directions must be under 2^31");
  }
  if (lengths.element_type() != ffi::S32) return Status::Error("lengths must be int32");
  if (sizes[options.time_major ? 1 : 2] == 0) return Status::Error("there are no time steps");
  if (sizes[4] % kUnitAlignment != 0) return Status::Error("the hidden size is not padded");
  sweep = {.cell = options.cell,
           .tf32 = options.tf32,
           .clip = options.clip,
           .path = options.path,
           .models = static_cast<int>(sizes[0]),
           .time = static_cast<int>(sizes[options.time_major ? 1 : 2]),
           .batch = static_cast<int>(sizes[options.time_major ? 2 : 1]),
           .directions = static_cast<int>(sizes[3]),
           .hidden = static_cast<int>(sizes[4]),
           .units = static_cast<int>(sizes[4] - options.padded_units),
           .time_major = options.time_major,
           .reverse = options.reverse,
           .lengths = DataOrNull<int32_t>(lengths),
           .cuts = DataOrNull<uint32_t>(cuts),
           .weights = DataOrNull(weights),
           .initial = initial,
           .final = final};
  return ToDType(y, sweep.dtype);
}

template <typename Backend>
struct Handlers {
  using Context = typename Backend::Context;

  static Status Forward(Context context, const Attributes& attributes, Buffer projected,
                        Buffer weights, Buffer bias, Buffer lengths, Buffer first_message,
                        Buffer h0, Buffer c0, Buffer cuts, Result y, Result slopes, Result links,
                        Result h, Result c, Result workspace) {
    Sweep sweep;
    JAXOPS_TRY(CheckRank(*y, 5));
    JAXOPS_TRY(ToSweep(attributes.options, *y, weights, lengths, cuts, ToState(h0, c0),
                       ToState(*h, *c), sweep));
    sweep.inputs = DataOrNull(projected);
    sweep.messages = DataOrNull(*y);
    sweep.slopes = DataOrNull(*slopes);
    sweep.links = DataOrNull(*links);
    sweep.first_message = DataOrNull(first_message);
    sweep.bias = DataOrNull(bias);
    return Backend::Run(sweep, ToWorkspace(*workspace), context);
  }

  static Status Backward(Context context, const Attributes& attributes, Buffer dy, Buffer slopes,
                         Buffer links, Buffer weights, Buffer lengths, Buffer dh, Buffer dc,
                         Buffer cuts, Result input_gradients, Result product_gradients, Result dh0,
                         Result dc0, Result workspace) {
    Sweep sweep;
    JAXOPS_TRY(CheckRank(dy, 5));
    JAXOPS_TRY(ToSweep(attributes.options, dy, weights, lengths, cuts, ToState(dh, dc),
                       ToState(*dh0, *dc0), sweep));
    sweep.backward = true;
    sweep.inputs = DataOrNull(dy);
    sweep.messages = DataOrNull(*product_gradients);
    sweep.slopes = DataOrNull(slopes);
    sweep.links = DataOrNull(links);
    sweep.input_gradients = DataOrNull(*input_gradients);
    return Backend::Run(sweep, ToWorkspace(*workspace), context);
  }
};

template <typename Backend>
std::vector<Target> Targets() {
  return {MakeTarget<Backend, Handlers<Backend>::Forward>("jaxops_recurrence_forward"),
          MakeTarget<Backend, Handlers<Backend>::Backward>("jaxops_recurrence_backward")};
}

}  // namespace jaxops::recurrence
