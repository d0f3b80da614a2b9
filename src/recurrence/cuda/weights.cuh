// Reads a layer's recurrent weights from global memory, as operands of the product.
#pragma once

#include <cstdint>

#include "cuda/vector.cuh"
#include "recurrence/contract.h"
#include "recurrence/cuda/math.cuh"

namespace jaxops::recurrence {

// Also the length of a row of weights.
template <typename Pass>
__device__ int MessageBytes(const Sweep& sweep) {
  return sweep.hidden * sizeof(typename Pass::Message);
}

// Where a lane's quarter of a chunk starts.
__device__ inline int ChunkOffset(int chunk) {
  return chunk * kChunkBytes + Quarter() * sizeof(uint4);
}

// Zero for a unit, a row or an offset that does not exist.
template <typename Pass>
__device__ uint4 LoadWeights(const Sweep& sweep, int layer, int unit, int row, int offset) {
  const int row_bytes = MessageBytes<Pass>(sweep);
  const int64_t rows = (static_cast<int64_t>(layer) * sweep.hidden + unit) * Pass::kRows + row;
  const char* start = static_cast<const char*>(sweep.weights) + rows * row_bytes;
  const bool exists = unit < sweep.hidden && row < Pass::kRows && offset < row_bytes;
  return Pass::Math::Round(Pass::LoadOrZero(exists, start + offset));
}

// One row of each of the 16 units from `first_unit`.
template <typename Pass>
__device__ Fragment LoadFragment(const Sweep& sweep, int layer, int first_unit, int row,
                                 int offset) {
  const int unit = first_unit + Line();
  return Fragment::OfRows(LoadWeights<Pass>(sweep, layer, unit, row, offset),
                          LoadWeights<Pass>(sweep, layer, unit + 8, row, offset));
}

// All of their rows.
template <typename Pass>
__device__ void LoadFragments(const Sweep& sweep, int layer, int first_unit, int offset,
                              Fragment (&fragments)[Pass::kRows]) {
#pragma unroll
  for (int row = 0; row < Pass::kRows; ++row) {
    fragments[row] = LoadFragment<Pass>(sweep, layer, first_unit, row, offset);
  }
}

}  // namespace jaxops::recurrence
