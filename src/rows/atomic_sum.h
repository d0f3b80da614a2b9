// The contract of a map that adds to `out` in any order. Only CUDA has it.
//
// Arrays are [outer, rows, heads, width]. Each size, and heads * width, is below 2^31.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace jaxops::rows {

struct AtomicSumArgs {
  struct Side {
    const int32_t* ids;  // [entries]; a source without any is by position
    uint32_t rows;
    bool wrap;  // negative ids count from the end
  };

  DType dtype;
  uint32_t entries, outer, heads, width;
  Side source;
  Side target;
  const void* x;
  const void* weights;  // [1 or outer, entries, heads] in the accumulation type, or none
  bool weights_vary_by_outer;
  const bool* is_done;  // if given and true, nothing is added
  void* out;            // in the accumulation type

  JAXOPS_HOST_DEVICE uint32_t row_size() const { return heads * width; }

  JAXOPS_HOST_DEVICE uint64_t SliceStart(const Side& side, uint32_t slice) const {
    return uint64_t{slice} * side.rows * row_size();
  }
};

}  // namespace jaxops::rows
