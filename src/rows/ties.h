// Maxima and minima whose derivative is shared among all entries that tie, as JAX shares it.
//
// Arrays are [rows, width]. Entries with a source out of range are absent. Rows and entries number
// less than 2^31.
#pragma once

#include "rows/contract.h"

namespace jaxops::rows {

struct TiesProblem {
  DType dtype;
  int64_t entries;
  int64_t width;
  Side source;  // by ids or by position
  Side target;  // by offsets
  Order order;
  const void* x;  // a row for each source
};

// NaN beats every number and ties with none. A target without entries gets the infinity that loses.
struct CountedExtremumArgs : TiesProblem {
  bool is_min;
  void* out;
  int32_t* counts;  // of the entries that equal `out`
};

// out[t] = sum of (x[s] == y[t]) * values[s] over t's entries, element by element.
struct TiedSumArgs : TiesProblem {
  const void* y;
  const void* values;      // in the accumulation type, as `out` is
  const bool* are_finite;  // whether all values are. Then only those that tie need be read.
  void* out;
};

}  // namespace jaxops::rows
