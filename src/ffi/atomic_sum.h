// The handler of the row engine's sum without a sort, which is for CUDA alone. The other end is
// jaxops/_src/primitives/rows/ffi.py.
#pragma once

#include "ffi/rows.h"
#include "rows/atomic_sum.h"

namespace jaxops::rows {

struct AtomicSumAttributes {
  bool sources_wrap, targets_wrap;

  void ForEachField(auto visit) {
    visit("sources_wrap", sources_wrap);
    visit("targets_wrap", targets_wrap);
  }
};

template <typename Backend>
Status SumAtomically(typename Backend::Context context, const AtomicSumAttributes& attributes,
                     Buffer x, Buffer sources, Buffer targets, Buffer base, Buffer weights,
                     Buffer is_done, Result out) {
  JAXOPS_TRY(CheckRank(x, 4));
  JAXOPS_TRY(CheckRank(*out, 4));
  const auto size = [](const Buffer& array, int axis) -> uint32_t {
    return array.dimensions()[axis];
  };
  AtomicSumArgs args = {
      .entries = static_cast<uint32_t>(targets.element_count()),
      .outer = size(x, 0),
      .heads = size(x, 2),
      .width = size(x, 3),
      .source = {DataOrNull<int32_t>(sources), size(x, 1), attributes.sources_wrap},
      .target = {DataOrNull<int32_t>(targets), size(*out, 1), attributes.targets_wrap},
      .x = x.untyped_data(),
      .weights = DataOrNull(weights),
      .is_done = DataOrNull<bool>(is_done),
      .out = out->untyped_data()};
  args.weights_vary_by_outer = args.weights && size(weights, 0) > 1;
  JAXOPS_TRY(ToDType(x, args.dtype));
  JAXOPS_TRY(Handlers<Backend>::StartFrom(context, base, *out));
  return Backend::Run(args, context);
}

template <typename Backend>
Target AtomicSumTarget() {
  return MakeTarget<Backend, SumAtomically<Backend>>("jaxops_rows_atomic_sum");
}

}  // namespace jaxops::rows
