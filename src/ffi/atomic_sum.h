// The handler of the row engine's sum without a sort, which is for CUDA alone. The other end is
// jaxops/_src/primitives/rows/ffi.py.
#pragma once

#include "ffi/rows.h"

namespace jaxops::rows {

template <typename Backend>
Status SumAtomically(typename Backend::Context context, const DotAttributes& attributes, Buffer x,
                     Buffer source_index, Buffer target_index, Buffer base, Buffer weights,
                     Buffer is_done, Result out) {
  AtomicSumArgs args = {.x = x.untyped_data(),
                        .weights = DataOrNull(weights),
                        .is_done = DataOrNull<bool>(is_done),
                        .out = out->untyped_data()};
  JAXOPS_TRY(ToDType(x, args.dtype));
  JAXOPS_TRY(ToSide(attributes.source, x, source_index, args.source));
  JAXOPS_TRY(ToSide(attributes.target, *out, target_index, args.target));
  args.shape = ToShape(x, args.source, source_index, args.target, target_index);
  args.weights_vary_by_outer = args.weights && weights.dimensions()[0] > 1;
  JAXOPS_TRY(Handlers<Backend>::StartFrom(context, base, *out));
  return Backend::Run(args, context);
}

template <typename Backend>
Target AtomicSumTarget() {
  return MakeTarget<Backend, SumAtomically<Backend>>("jaxops_rows_atomic_sum");
}

}  // namespace jaxops::rows
