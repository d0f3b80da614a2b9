// Translates between XLA's FFI types and ours.
#pragma once

#include <string>

#include "core/dtype.h"
#include "core/index_array.h"
#include "core/status.h"
#include "core/workspace.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// An operand that a call does not use is an empty array.
template <typename T = void>
T* DataOrNull(const Buffer& buffer) {
  return buffer.element_count() == 0 ? nullptr : static_cast<T*>(buffer.untyped_data());
}

inline Workspace ToWorkspace(const Buffer& buffer) {
  return Workspace(buffer.untyped_data(), buffer.size_bytes());
}

inline Status CheckRank(const Buffer& buffer, size_t rank) {
  if (buffer.dimensions().size() == rank) return Status::Ok();
  return Status::Error("an operand has rank " + std::to_string(buffer.dimensions().size()) +
                       " instead of " + std::to_string(rank));
}

inline Status ToDType(const Buffer& buffer, DType& dtype) {
  constexpr std::pair<ffi::DataType, DType> kTypes[] = {
      {ffi::F16, DType::kFloat16}, {ffi::BF16, DType::kBFloat16}, {ffi::F32, DType::kFloat32},
      {ffi::F64, DType::kFloat64}, {ffi::S32, DType::kInt32},     {ffi::S64, DType::kInt64}};
  for (const auto& [theirs, ours] : kTypes) {
    if (buffer.element_type() == theirs) {
      dtype = ours;
      return Status::Ok();
    }
  }
  return Status::Error("there is no kernel for this dtype");
}

inline Status ToIndexArray(const Buffer& buffer, IndexArray& array) {
  if (buffer.element_type() == ffi::S32) {
    array = IndexArray(DataOrNull<int32_t>(buffer));
  } else if (buffer.element_type() == ffi::S64) {
    array = IndexArray(DataOrNull<int64_t>(buffer));
  } else {
    return Status::Error("indices must be int32 or int64");
  }
  return Status::Ok();
}

}  // namespace jaxops
