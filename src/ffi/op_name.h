// The optional attribute "op", which names the public function that a call serves. The other end is
// jaxops/_src/core/custom_call.py.
//
// A binding accepts only its exact list of attributes, and stored exports may lack this one. So it
// is taken out of the call before the binding sees it.
#pragma once

#include <algorithm>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jaxops {

constexpr int kMaxAttributes = 8;

// That of the handler which this thread is running. Empty if its call has none.
inline thread_local std::string_view op_name;

inline std::string_view ToString(const XLA_FFI_ByteSpan* span) { return {span->ptr, span->len}; }

// `attributes.size` if there is none, as in XLA's query for a handler's metadata.
inline int64_t FindOpName(const XLA_FFI_Attrs& attributes) {
  int64_t i = 0;
  for (; i < attributes.size; ++i) {
    const bool is_string = attributes.types[i] == XLA_FFI_AttrType_STRING;
    if (is_string && ToString(attributes.names[i]) == "op") break;
  }
  return i;
}

inline XLA_FFI_Error* CallNamingOp(const xla::ffi::Ffi& handler, XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Attrs& all = frame->attrs;
  const int64_t found = FindOpName(all);
  if (found == all.size || all.size > kMaxAttributes) return handler.Call(frame);

  // Threads may share XLA's lists, so the shorter ones are copies.
  XLA_FFI_AttrType types[kMaxAttributes];
  XLA_FFI_ByteSpan* names[kMaxAttributes];
  void* values[kMaxAttributes];
  const auto copy_others = [&](auto* from, auto* to) {
    std::copy(from + found + 1, from + all.size, std::copy(from, from + found, to));
    return to;
  };
  XLA_FFI_CallFrame rest = *frame;
  rest.attrs.size = all.size - 1;
  rest.attrs.types = copy_others(all.types, types);
  rest.attrs.names = copy_others(all.names, names);
  rest.attrs.attrs = copy_others(all.attrs, values);

  op_name = ToString(static_cast<XLA_FFI_ByteSpan*>(all.attrs[found]));
  XLA_FFI_Error* error = handler.Call(&rest);
  op_name = {};
  return error;
}

}  // namespace jaxops
