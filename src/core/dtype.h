// The element types that have native kernels.
#pragma once

namespace jaxops {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

constexpr int ByteWidth(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    default:
      return 8;
  }
}

constexpr bool IsFloat(DType dtype) { return dtype != DType::kInt32 && dtype != DType::kInt64; }

// Half precision is summed and multiplied in float32.
constexpr DType WideDType(DType dtype) { return ByteWidth(dtype) == 2 ? DType::kFloat32 : dtype; }

}  // namespace jaxops
