// Chooses a kernel's template arguments on the host.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "core/dtype.h"
#include "core/status.h"
#include "cuda/alignment.h"
#include "cuda/numeric.cuh"

namespace jaxops::cuda {

// Calls `function` with a value of the type that `dtype` names.
template <typename Function>
Status DispatchDType(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat16:
      return function(__half{});
    case DType::kBFloat16:
      return function(__nv_bfloat16{});
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat64:
      return function(double{});
    case DType::kInt32:
      return function(int32_t{});
    case DType::kInt64:
      return function(int64_t{});
  }
  return Status::Error("unknown dtype");
}

// Calls `function` with the longest vector, of 16 bytes, two elements or one, that divides `width`
// and at which all of `arrays` are aligned.
template <typename T, typename Function>
Status DispatchVectorSize(int64_t width, std::initializer_list<const void*> arrays,
                          Function function) {
  if (AreAligned(arrays)) {
    constexpr int kLongest = kMaxAccessBytes / sizeof(T);
    if (width % kLongest == 0) return function(std::integral_constant<int, kLongest>{});
    if (width % 2 == 0) return function(std::integral_constant<int, 2>{});
  }
  return function(std::integral_constant<int, 1>{});
}

}  // namespace jaxops::cuda
