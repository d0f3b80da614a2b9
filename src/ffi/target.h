#pragma once

#include <exception>
#include <string>
#include <utility>

#include "ffi/buffers.h"
#include "ffi/op_name.h"

namespace jaxops {

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

inline ffi::Error ToError(const char* target, const Status& status) {
  if (status.ok()) return ffi::Error::Success();
  const std::string prefix = op_name.empty() ? "" : std::string(op_name) + ": ";
  return ffi::Error::Internal(prefix + target + ": " + status.message());
}

// `binding` describes the parameters of `kFunction`, which returns a Status. On a GPU it only
// enqueues work, so that XLA may record it in a CUDA graph.
template <auto kFunction, typename Binding>
Target MakeTarget(const char* name, Binding&& binding) {
  auto call = [name](auto... arguments) {
    try {
      return ToError(name, kFunction(arguments...));
    } catch (const std::exception& error) {  // a CPU kernel may run out of memory
      return ToError(name, Status::Error(error.what()));
    }
  };
  static const auto* handler =
      std::move(binding).To(std::move(call), {ffi::Traits::kCmdBufferCompatible}).release();
  return {name, [](XLA_FFI_CallFrame* frame) { return CallNamingOp(*handler, frame); }};
}

}  // namespace jaxops
