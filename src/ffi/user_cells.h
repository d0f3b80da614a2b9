// The handlers of users' cells, which are for CUDA alone. The other end is
// jaxops/_src/primitives/cells/native_form.py.
//
// A target can only grow at its end, so a call's first stream lies apart from its others.
#pragma once

#include <algorithm>

#include "ffi/recurrence.h"

namespace jaxops::recurrence {

struct UserAttributes {
  Options options;
  std::string_view source;
  SourceFormat source_format = SourceFormat::kFixedArrays;
  int32_t gates;
  bool has_sums;

  void ForEachField(auto visit) {
    visit("options", options);
    visit("source", source);
    visit("source_format", source_format, SourceFormat::kStreams);
    visit("gates", gates);
    visit("has_sums", has_sums);
  }
};

inline Status ToStreams(const std::vector<Buffer>& arrays, const void* (&streams)[kMaxStreams]) {
  if (arrays.size() > kMaxStreams) return Status::Error("the cell has too many streams");
  std::ranges::transform(arrays, streams, DataOrNull<>);
  return Status::Ok();
}

inline std::vector<Buffer> Joined(Buffer first, std::vector<Buffer> others) {
  others.insert(others.begin(), first);
  return others;
}

template <typename Backend>
struct UserHandlers {
  using Context = typename Backend::Context;

  static Status Forward(Context context, const UserAttributes& attributes, Buffer first_read,
                        Buffer weights, Buffer parameters, Buffer lengths, Buffer first_message,
                        Buffer initial, Buffer cuts, LastOperands other_reads, Result messages,
                        Result slopes, Result links, Result final, Result workspace,
                        LastResults writes) {
    Sweep sweep;
    JAXOPS_TRY(CheckRank(*messages, 5));
    JAXOPS_TRY(ToSweep(attributes.options, *messages, weights, lengths, cuts, {DataOrNull(initial)},
                       {DataOrNull(*final)}, sweep));
    JAXOPS_TRY(ToStreams(Joined(first_read, other_reads.arrays), sweep.reads));
    JAXOPS_TRY(ToStreams(writes.arrays, sweep.writes));
    sweep.messages = DataOrNull(*messages);
    sweep.slopes = DataOrNull(*slopes);
    sweep.links = DataOrNull(*links);
    sweep.first_message = DataOrNull(first_message);
    sweep.parameters = DataOrNull(parameters);
    return Run(context, attributes, sweep, *workspace);
  }

  static Status Backward(Context context, const UserAttributes& attributes, Buffer first_read,
                         Buffer slopes, Buffer links, Buffer weights, Buffer parameters,
                         Buffer lengths, Buffer d_final, Buffer cuts, LastOperands other_reads,
                         Result first_write, Result product_gradients, Result d_initial,
                         Result workspace, LastResults other_writes) {
    Sweep sweep;
    JAXOPS_TRY(CheckRank(*product_gradients, 6));
    JAXOPS_TRY(ToSweep(attributes.options, *product_gradients, weights, lengths, cuts,
                       {DataOrNull(d_final)}, {DataOrNull(*d_initial)}, sweep));
    JAXOPS_TRY(ToStreams(Joined(first_read, other_reads.arrays), sweep.reads));
    JAXOPS_TRY(ToStreams(Joined(*first_write, other_writes.arrays), sweep.writes));
    sweep.backward = true;
    sweep.messages = DataOrNull(*product_gradients);
    sweep.slopes = DataOrNull(slopes);
    sweep.links = DataOrNull(links);
    sweep.parameters = DataOrNull(parameters);
    return Run(context, attributes, sweep, *workspace);
  }

 private:
  static Status Run(Context context, const UserAttributes& attributes, const Sweep& sweep,
                    const Buffer& workspace) {
    const UserSource cell = {attributes.source.data(), std::ssize(attributes.source),
                             attributes.source_format, attributes.gates, attributes.has_sums};
    return Backend::Run(cell, sweep, ToWorkspace(workspace), context);
  }
};

template <typename Backend>
std::vector<Target> UserTargets() {
  return {MakeTarget<Backend, UserHandlers<Backend>::Forward>("jaxops_cell_forward"),
          MakeTarget<Backend, UserHandlers<Backend>::Backward>("jaxops_cell_backward")};
}

}  // namespace jaxops::recurrence
