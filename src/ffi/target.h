// Makes an FFI target of a function `Status Handler(Context, const Attributes&, arrays...)`, where
// each array is a Buffer for an operand or a Result, or all the remaining ones of either kind. The
// other end is jaxops/_src/core/custom_call.py.
//
// Exported programs store a call as it was. A target may gain attributes, and operands or results
// after its last: in a call that lacks them they are defaults and empty arrays, and mean "off".
#pragma once

#include <exception>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ffi/attributes.h"
#include "ffi/buffers.h"

namespace jaxops {

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

struct LastOperands {
  std::vector<Buffer> arrays;
};
struct LastResults {
  std::vector<Buffer> arrays;
};

// Hands out a call's operands and results in order.
class CallArrays {
 public:
  CallArrays(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  Buffer Next(std::type_identity<Buffer>) {
    const auto operand = operands_.get<Buffer>(taken_operands_++);
    return operand.has_value() ? *operand : Absent();
  }

  Result Next(std::type_identity<Result>) {
    const auto result = results_.get<Buffer>(taken_results_++);
    return result.has_value() ? *result : Result(Absent());
  }

  LastOperands Next(std::type_identity<LastOperands>) {
    LastOperands last;
    while (taken_operands_ < operands_.size())
      last.arrays.push_back(Next(std::type_identity<Buffer>{}));
    return last;
  }

  LastResults Next(std::type_identity<LastResults>) {
    LastResults last;
    while (taken_results_ < results_.size())
      last.arrays.push_back(*Next(std::type_identity<Result>{}));
    return last;
  }

  Status CheckNoneIsLeft() const {
    if (operands_.size() > taken_operands_) {
      return Unknown("operand " + std::to_string(taken_operands_));
    }
    if (results_.size() > taken_results_)
      return Unknown("result " + std::to_string(taken_results_));
    return Status::Ok();
  }

 private:
  static Buffer Absent() {
    static int64_t size = 0;
    static const XLA_FFI_Buffer empty = {.struct_size = XLA_FFI_Buffer_STRUCT_SIZE,
                                         .dtype = XLA_FFI_DataType_S32,
                                         .rank = 1,
                                         .dims = &size};
    return Buffer(&empty);
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t taken_operands_ = 0, taken_results_ = 0;
};

template <typename Context, typename Attributes, typename... Arrays>
Status Call(Status (*handler)(Context, const Attributes&, Arrays...), Context context,
            CallArrays all, const ffi::Dictionary& dictionary) {
  Attributes attributes = {};
  JAXOPS_TRY(ReadAttributes(dictionary, attributes));
  const std::tuple<Arrays...> arrays{all.Next(std::type_identity<Arrays>{})...};  // left to right
  JAXOPS_TRY(all.CheckNoneIsLeft());
  try {
    return std::apply([&](auto... each) { return handler(context, attributes, each...); }, arrays);
  } catch (const std::exception& error) {  // a CPU kernel may run out of memory
    return Status::Error(error.what());
  }
}

// On a GPU `kHandler` must only enqueue work, so that XLA may record it in a CUDA graph.
template <typename Backend, auto kHandler>
Target MakeTarget(const char* name) {
  auto call = [name](typename Backend::Context context, ffi::RemainingArgs operands,
                     ffi::RemainingRets results, ffi::Dictionary attributes) {
    const Status status = Call(kHandler, context, {operands, results}, attributes);
    if (status.ok()) return ffi::Error::Success();
    const auto op = attributes.get<std::string_view>(kOpAttribute);
    const std::string prefix = op.has_value() ? std::string(*op) + ": " : "";
    return ffi::Error::Internal(prefix + name + ": " + status.message());
  };
  static const auto* handler = ffi::Ffi::Bind()
                                   .template Ctx<typename Backend::ContextTag>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(std::move(call), {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return {name, [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); }};
}

}  // namespace jaxops
