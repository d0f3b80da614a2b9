// The handler of loop kernels, which is for CUDA alone. The other end is
// jaxops/_src/primitives/loop/ffi.py.
#pragma once

#include "ffi/target.h"
#include "loop/contract.h"

namespace jaxops::loop {

struct Attributes {
  std::string_view source;
  int64_t blocks;
  int32_t threads;
  int32_t shared_bytes;

  void ForEachField(auto visit) {
    visit("source", source);
    visit("blocks", blocks);
    visit("threads", threads);
    visit("shared_bytes", shared_bytes);
  }
};

template <typename Backend>
Status Handle(typename Backend::Context context, const Attributes& attributes,
              LastOperands operands, LastResults results) {
  Launch launch = {attributes.source, attributes.blocks, attributes.threads,
                   attributes.shared_bytes};
  for (const Buffer& array : operands.arrays) launch.arrays.push_back(array.untyped_data());
  for (const Buffer& array : results.arrays) launch.arrays.push_back(array.untyped_data());
  return Backend::Run(launch, context);
}

template <typename Backend>
Target LoopTarget() {
  return MakeTarget<Backend, Handle<Backend>>("jaxops_loop_kernel");
}

}  // namespace jaxops::loop
