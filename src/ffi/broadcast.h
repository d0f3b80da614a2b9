// The broadcast engine's FFI handler. The other end is jaxops/_src/primitives/broadcast/ffi.py.
#pragma once

#include <vector>

#include "broadcast/contract.h"
#include "ffi/buffers.h"
#include "ffi/target.h"

namespace jaxops::broadcast {

struct Attributes {
  Arithmetic arithmetic;

  void ForEachField(auto visit) { visit("arithmetic", arithmetic, Arithmetic::kDivide); }
};

// The arrays that are present have one rank, and a size of 1 where they are broadcast.
inline Status MergeAxes(const Buffer (&buffers)[kRoles], GradientArgs& args) {
  int64_t inner[kRoles] = {1, 1, 1, 1, 1};
  for (int a = buffers[kCotangent].dimensions().size() - 1; a >= 0; --a) {
    Axis axis = {.size = 1};
    bool continues_previous = args.rank > 0;
    for (int role = 0; role < kRoles; ++role) {
      const int64_t size = args.arrays[role].data ? buffers[role].dimensions()[a] : 1;
      axis.size = Max(axis.size, size);
      axis.strides[role] = size > 1 ? inner[role] : 0;
      inner[role] *= size;
      continues_previous &= (size > 1) == (args.axes[Max(args.rank - 1, 0)].strides[role] != 0);
    }
    if (axis.size == 1) continue;
    if (continues_previous) {
      args.axes[args.rank - 1].size *= axis.size;
    } else if (args.rank < kMaxAxes) {
      args.axes[args.rank++] = axis;
    } else {
      return Status::Error("the broadcast alternates over too many axes");
    }
  }
  if (args.rank == 0) args.axes[args.rank++] = {1, {1, 1, 1, 1, 1}};
  return Status::Ok();
}

template <typename Backend>
Status Gradients(typename Backend::Context context, const Attributes& attributes, Buffer cotangent,
                 Buffer x, Buffer y, Result dx, Result dy, Result workspace) {
  const Buffer buffers[kRoles] = {cotangent, x, y, *dx, *dy};
  GradientArgs args = {.arithmetic = attributes.arithmetic};
  bool has_terms = true;
  for (int role = 0; role < kRoles; ++role) {
    // An array that is not needed has an integer dtype, since a needed one may be empty too.
    if (buffers[role].element_type() == ffi::S32) continue;
    JAXOPS_TRY(CheckRank(buffers[role], cotangent.dimensions().size()));
    JAXOPS_TRY(ToDType(buffers[role], args.arrays[role].dtype));
    args.arrays[role].data = DataOrNull(buffers[role]);
    has_terms &= args.arrays[role].data != nullptr;
  }
  if (has_terms) {
    JAXOPS_TRY(MergeAxes(buffers, args));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }
  for (Role role : kGradients) {
    if (!args.Has(role)) continue;
    JAXOPS_TRY(Backend::Clear(args.arrays[role].data, buffers[role].size_bytes(), context));
  }
  return Status::Ok();
}

template <typename Backend>
std::vector<Target> Targets() {
  return {MakeTarget<Backend, Gradients<Backend>>("jaxops_broadcast_gradients")};
}

}  // namespace jaxops::broadcast
