// jaxops._cuda: the CUDA handlers, and what they were built with. Importing it needs no driver.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "broadcast/cuda/engine.h"
#include "cuda/check.h"
#include "cuda/compiled.h"
#include "cuda/device_check.h"
#include "ffi/atomic_sum.h"
#include "ffi/cuda_probes.h"
#include "ffi/loop.h"
#include "ffi/module.h"
#include "ffi/user_cells.h"
#include "loop/cuda/engine.h"
#include "recurrence/cuda/engine.h"
#include "rows/cuda/engine.h"
#include "scan/cuda/engine.h"

namespace jaxops {
namespace {

namespace nb = nanobind;

// The runtime also keeps an error for the thread, where CUB would find it after its next launch.
Status ForgettingError(Status status) {
  if (!status.ok()) cudaGetLastError();
  return status;
}

struct CudaBackend {
  using Context = cudaStream_t;
  using ContextTag = ffi::PlatformStream<cudaStream_t>;

  static Status Copy(void* to, const void* from, size_t bytes, Context stream) {
    return ForgettingError(
        cuda::Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)));
  }

  static Status Clear(void* data, size_t bytes, Context stream) {
    return ForgettingError(cuda::Check(cudaMemsetAsync(data, 0, bytes, stream)));
  }

  template <typename... Arguments>
  static Status Run(const Arguments&... arguments) {
    using broadcast::Run;
    using loop::Run;
    using recurrence::Run;
    using rows::Run;
    using scan::Run;
    return ForgettingError(Run(arguments...));
  }
};

nb::handle compiler;

Status CompileInPython(const std::string& program, int capability, std::string& image) {
  const nb::gil_scoped_acquire gil;
  try {
    const auto bytes = nb::cast<nb::bytes>(compiler(program, capability));
    image.assign(bytes.c_str(), bytes.size());
    return Status::Ok();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_KeyboardInterrupt))
      return Status::Error(nb::str(error.value()).c_str());
    // An exception cannot pass through XLA, so Python raises this one again once XLA has returned.
    PyErr_SetInterrupt();
    return Status::Error("compiling the kernel was interrupted");
  }
}

nb::tuple VersionOf(int number) { return nb::make_tuple(number / 1000, number % 1000 / 10); }

}  // namespace

NB_MODULE(_cuda, module) {
  std::vector<Target> cuda_only = recurrence::UserTargets<CudaBackend>();
  cuda_only.push_back(loop::LoopTarget<CudaBackend>());
  cuda_only.push_back(rows::AtomicSumTarget<CudaBackend>());
  Describe<CudaBackend>(module, cuda_only);
  AddProbes(module.def_submodule("probes"), module.attr("targets"));
  module.def("device_error", [](int device) { return cuda::CheckDevice(device).message(); });
  module.def("set_compiler", [](nb::callable function) {
    compiler = function.release();
    cuda::SetCompiler(CompileInPython);
  });
  module.def("most_cluster_blocks", [](int device) {
    int blocks;
    return recurrence::MostClusterBlocks(device, blocks).ok() ? blocks : 0;
  });
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return VersionOf(version);
  });
  module.attr("architectures") = JAXOPS_CUDA_ARCHITECTURES;
  module.attr("cuda_version") = VersionOf(CUDART_VERSION);
}

}  // namespace jaxops
