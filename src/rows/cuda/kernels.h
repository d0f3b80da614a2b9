// The kernels behind a map.
#pragma once

#include "rows/cuda/engine.h"

namespace jaxops::rows {

// For targets addressed by position, and for Operation::kOverwrite.
template <typename T>
Status Copy(const MapArgs& args, Workspace workspace, cudaStream_t stream);

// For targets addressed by offsets or sorted ids.
template <typename T>
Status Reduce(const MapArgs& args, Workspace workspace, cudaStream_t stream);

// The same for offsets alone, a row at a time. It suits small calls, and weights that vary in a
// row.
template <typename T>
Status ReduceByRows(const MapArgs& args, Workspace workspace, cudaStream_t stream);

}  // namespace jaxops::rows
