// Compiled once for each dtype, as JAXOPS_ELEMENT, so that the build can run them in parallel.
#include "rows/cuda/copy.cuh"
#include "rows/cuda/reduce.cuh"

namespace jaxops::rows {

template Status Copy<JAXOPS_ELEMENT>(const MapArgs&, Workspace, cudaStream_t);
template Status Reduce<JAXOPS_ELEMENT>(const MapArgs&, Workspace, cudaStream_t);

}  // namespace jaxops::rows
