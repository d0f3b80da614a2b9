// Attention over edges. For each target t and head, over t's entries e with sources s:
//
//   logit[e] = scale * <query[t], key[s]> + bias[e]
//   weight[e] = exp(logit[e] - shift[t]) / total[t]
//   out[t] = sum of weight[e] * value[s]
//
// Arrays are [rows, heads, width]. Entries with a source out of range are absent. Rows and entries
// number less than 2^31.
#pragma once

#include "rows/contract.h"

namespace jaxops::rows {

// `shift` is the largest logit, or 0 if that is -inf. One log-sum-exp in their place would lose the
// weights' digits to a large logit.
template <typename Real>
struct Normalizer {
  Real shift;
  Real total;
};

struct AttentionProblem {
  DType dtype;
  int64_t entries;
  int64_t heads;
  int64_t key_width;  // may be 0
  int64_t value_width;
  Side source;  // by ids
  Side target;  // by offsets
  Order order;
  double scale;
  const void* query;
  const void* key;
  const void* value;
  const void* bias;  // [entries, heads] in the accumulation type, or none
};

struct AttentionArgs : AttentionProblem {
  void* out;
  bool out_is_wide;
  void* normalizers;  // [targets, heads]
};

// With g for the cotangent, a logit's gradient is weight[e] * (<g[t], value[s]> - <g[t], out[t]>).
// Those of the keys and values are sums by source, which a map takes from the last three arrays.
struct AttentionGradientArgs : AttentionProblem {
  const void* out;  // in the accumulation type
  const void* normalizers;
  const void* cotangent;
  void* query_gradient;
  // [entries, heads] in the accumulation type, and 0 for absent entries.
  void* weights;
  void* product_gradient;  // of <query, key>, or none
  void* bias_gradient;     // or none
};

}  // namespace jaxops::rows
