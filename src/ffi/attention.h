// The FFI handlers of attention over edges. The other end is
// jaxops/_src/primitives/attention/ffi.py.
#pragma once

#include <vector>

#include "ffi/buffers.h"
#include "ffi/target.h"
#include "rows/attention.h"

namespace jaxops::rows {

struct AttentionAttributes {
  double scale;

  void ForEachField(auto visit) { visit("scale", scale); }
};

inline Status ToProblem(const AttentionAttributes& attributes, Buffer query, Buffer key,
                        Buffer value, Buffer bias, Buffer sources, Buffer offsets, Buffer order,
                        AttentionProblem& problem) {
  for (const Buffer& array : {query, key, value}) JAXOPS_TRY(CheckRank(array, 3));
  problem = {.entries = static_cast<int64_t>(sources.element_count()),
             .heads = value.dimensions()[1],
             .key_width = key.dimensions()[2],
             .value_width = value.dimensions()[2],
             .source = {.addressing = Addressing::kIndices, .rows = value.dimensions()[0]},
             .target = {.addressing = Addressing::kOffsets, .rows = query.dimensions()[0]},
             .scale = attributes.scale,
             .query = DataOrNull(query),
             .key = DataOrNull(key),
             .value = DataOrNull(value),
             .bias = DataOrNull(bias)};
  if (Max(problem.entries, Max(problem.source.rows, problem.target.rows)) >= INT32_MAX) {
    return Status::Error("attention needs fewer than 2^31 - 1 edges and nodes");
  }
  JAXOPS_TRY(ToDType(value, problem.dtype));
  JAXOPS_TRY(ToIndexArray(sources, problem.source.index));
  JAXOPS_TRY(ToIndexArray(offsets, problem.target.index));
  return ToIndexArray(order, problem.order.entries);
}

template <typename Backend>
struct AttentionHandlers {
  using Context = typename Backend::Context;

  static Status Forward(Context context, const AttentionAttributes& attributes, Buffer query,
                        Buffer key, Buffer value, Buffer bias, Buffer sources, Buffer offsets,
                        Buffer order, Result out, Result normalizers, Result workspace) {
    AttentionArgs args = {{},
                          out->untyped_data(),
                          out->element_type() == normalizers->element_type(),
                          normalizers->untyped_data()};
    JAXOPS_TRY(ToProblem(attributes, query, key, value, bias, sources, offsets, order, args));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }

  static Status Backward(Context context, const AttentionAttributes& attributes, Buffer query,
                         Buffer key, Buffer value, Buffer bias, Buffer sources, Buffer offsets,
                         Buffer order, Buffer out, Buffer normalizers, Buffer cotangent,
                         Result query_gradient, Result weights, Result product_gradient,
                         Result bias_gradient, Result workspace) {
    AttentionGradientArgs args = {{},
                                  out.untyped_data(),
                                  normalizers.untyped_data(),
                                  cotangent.untyped_data(),
                                  DataOrNull(*query_gradient),
                                  DataOrNull(*weights),
                                  DataOrNull(*product_gradient),
                                  DataOrNull(*bias_gradient)};
    JAXOPS_TRY(ToProblem(attributes, query, key, value, bias, sources, offsets, order, args));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }
};

template <typename Backend>
std::vector<Target> AttentionTargets() {
  using Attention = AttentionHandlers<Backend>;
  return {MakeTarget<Backend, Attention::Forward>("jaxops_attention_forward"),
          MakeTarget<Backend, Attention::Backward>("jaxops_attention_backward")};
}

}  // namespace jaxops::rows
