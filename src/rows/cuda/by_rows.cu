// Compiled once for each dtype, as JAXOPS_ELEMENT.
#include "rows/cuda/by_rows.cuh"

namespace jaxops::rows {

template Status ReduceByRows<JAXOPS_ELEMENT>(const MapArgs&, Workspace, cudaStream_t);

}  // namespace jaxops::rows
