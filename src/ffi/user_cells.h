// The handlers of users' cells, which are for CUDA alone. The other end is
// jaxops/_src/primitives/recurrence/user_cell/ffi.py.
#pragma once

#include "ffi/recurrence.h"

namespace jaxops::recurrence {

struct UserAttributes {
  Options options;
  std::string_view source;
  int32_t gates;
  bool has_sums;

  void ForEachField(auto visit) {
    visit("options", options);
    visit("source", source);
    visit("gates", gates);
    visit("has_sums", has_sums);
  }
};

// With `kOnlyCompiles`, they are the initializers.
template <typename Backend, bool kOnlyCompiles>
struct UserHandlers {
  using Context = typename Backend::Context;

  static Status Forward(Context context, const UserAttributes& attributes, Buffer inputs,
                        Buffer weights, Buffer parameters, Buffer lengths, Buffer first_message,
                        Buffer initial, Buffer cuts, Result y, Result slopes, Result links,
                        Result final, Result workspace, Result others) {
    Sweep sweep;
    JAXOPS_TRY(ToSweep(attributes.options, *y, weights, lengths, cuts, {DataOrNull(initial)},
                       {DataOrNull(*final)}, sweep));
    sweep.inputs = DataOrNull(inputs);
    sweep.messages = DataOrNull(*y);
    sweep.slopes = DataOrNull(*slopes);
    sweep.links = DataOrNull(*links);
    sweep.others = DataOrNull(*others);
    sweep.first_message = DataOrNull(first_message);
    sweep.bias = DataOrNull(parameters);
    return Run(context, attributes, sweep, *workspace);
  }

  static Status Backward(Context context, const UserAttributes& attributes, Buffer dy,
                         Buffer slopes, Buffer links, Buffer weights, Buffer parameters,
                         Buffer lengths, Buffer d_final, Buffer cuts, Buffer d_others,
                         Result input_gradients, Result product_gradients, Result d_initial,
                         Result workspace) {
    Sweep sweep;
    JAXOPS_TRY(ToSweep(attributes.options, dy, weights, lengths, cuts, {DataOrNull(d_final)},
                       {DataOrNull(*d_initial)}, sweep));
    sweep.backward = true;
    sweep.inputs = DataOrNull(dy);
    sweep.messages = DataOrNull(*product_gradients);
    sweep.slopes = DataOrNull(slopes);
    sweep.links = DataOrNull(links);
    sweep.bias = DataOrNull(parameters);
    sweep.others = DataOrNull(d_others);
    sweep.input_gradients = DataOrNull(*input_gradients);
    return Run(context, attributes, sweep, *workspace);
  }

 private:
  static Status Run(Context context, const UserAttributes& attributes, const Sweep& sweep,
                    const Buffer& workspace) {
    const UserSource cell = {attributes.source.data(), std::ssize(attributes.source),
                             attributes.gates, attributes.has_sums};
    return kOnlyCompiles ? Backend::Compile(cell, sweep)
                         : Backend::Run(cell, sweep, ToWorkspace(workspace), context);
  }
};

template <typename Backend>
std::vector<Target> UserTargets() {
  using Runs = UserHandlers<Backend, false>;
  using Compiles = UserHandlers<Backend, true>;
  return {MakeTarget<Backend, Runs::Forward, Compiles::Forward>("jaxops_cell_forward"),
          MakeTarget<Backend, Runs::Backward, Compiles::Backward>("jaxops_cell_backward")};
}

}  // namespace jaxops::recurrence
