// The kernels behind a map.
#pragma once

#include "rows/cuda/engine.h"

namespace jaxops::rows {

// For targets addressed by position, and for Operation::kOverwrite.
template <typename T>
Status Copy(const MapArgs& args, Workspace workspace, cudaStream_t stream);

// For targets addressed by offsets or sorted ids. If there is an `order`, the entry at place p of
// the targets is order[p]; sources and weights keep the entries' own numbers.
template <typename T>
Status Reduce(const MapArgs& args, IndexArray order, Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::rows
