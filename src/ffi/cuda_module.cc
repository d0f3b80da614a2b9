// jaxops._cuda: the CUDA handlers, and what they were built with. Importing it needs no driver.
#include <nanobind/nanobind.h>

#include "ffi/rows.h"
#include "rows/cuda/engine.h"

namespace jaxops {
namespace {

namespace nb = nanobind;

struct CudaBackend {
  using Context = cudaStream_t;
  using ContextTag = ffi::PlatformStream<cudaStream_t>;

  template <typename... Arguments>
  static Status Run(const Arguments&... arguments) {
    return rows::Run(arguments...);
  }
};

}  // namespace

NB_MODULE(_cuda, module) {
  nb::dict targets;
  for (const Target& target : rows::Targets<CudaBackend>()) {
    targets[target.name] = nb::capsule(reinterpret_cast<void*>(target.handler));
  }
  module.attr("targets") = targets;
  module.attr("build_option") = JAXOPS_CUDA;
  module.attr("architectures") = JAXOPS_CUDA_ARCHITECTURES;
  module.attr("cuda_version") = nb::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jaxops
