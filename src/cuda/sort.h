#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/status.h"
#include "core/workspace.h"

namespace jaxops::cuda {

template <typename Index>
struct Pairs {
  Index* keys;
  Index* values;
};

// Each pass of the sort moves the pairs between two places. This guesses at their number.
bool SortsInOddPasses(int64_t max_key);

// A stable sort of pairs whose keys are in [0, max_key]. It overwrites both `pairs` and `spare`,
// and repoints `pairs` at the one with the result. Index is int32_t or int64_t.
template <typename Index>
Status SortPairs(Pairs<Index>& pairs, Pairs<Index> spare, int64_t count, int64_t max_key,
                 Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::cuda
