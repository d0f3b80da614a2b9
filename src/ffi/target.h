#pragma once

#include <utility>

#include "ffi/buffers.h"

namespace jaxops {

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

// `binding` describes the parameters of `kFunction`, which returns a Status and only enqueues
// work, so that XLA may record it in a CUDA graph.
template <auto kFunction, typename Binding>
Target MakeTarget(const char* name, Binding&& binding) {
  auto call = [name](auto... arguments) { return ToError(name, kFunction(arguments...)); };
  static const auto* handler =
      std::move(binding).To(std::move(call), {ffi::Traits::kCmdBufferCompatible}).release();
  return {name, [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); }};
}

}  // namespace jaxops
