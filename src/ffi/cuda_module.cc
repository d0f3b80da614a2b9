// jaxops._cuda: the CUDA handlers, and what they were built with. Importing it needs no driver.
#include <nanobind/nanobind.h>

#include <atomic>
#include <stdexcept>
#include <tuple>

#include "broadcast/cuda/engine.h"
#include "cuda/check.h"
#include "ffi/module.h"
#include "recurrence/cuda/capacity.h"
#include "recurrence/cuda/engine.h"
#include "rows/cuda/engine.h"

namespace jaxops {
namespace {

namespace nb = nanobind;

// The runtime also keeps an error for the thread, where CUB would find it after its next launch.
Status ForgettingError(Status status) {
  if (!status.ok()) cudaGetLastError();
  return status;
}

// For tests, which cannot see from Python whether XLA uses CUDA graphs.
std::atomic<int64_t> recorded_calls = 0;

void CountIfRecorded(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const Status status = ForgettingError(cuda::Check(cudaStreamIsCapturing(stream, &capture)));
  if (status.ok() && capture == cudaStreamCaptureStatusActive) ++recorded_calls;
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
    using recurrence::Run;
    using rows::Run;
    CountIfRecorded(std::get<sizeof...(Arguments) - 1>(std::tie(arguments...)));
    return ForgettingError(Run(arguments...));
  }
};

void ThrowIfFailed(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

// The path that the first GPU takes for such a layer. Enums travel as their numbers.
int RecurrencePath(int cell, bool backward, int dtype, bool tf32, int batch, int directions,
                   int hidden) {
  const recurrence::Sweep sweep = {.cell = static_cast<recurrence::Cell>(cell),
                                   .backward = backward,
                                   .dtype = static_cast<DType>(dtype),
                                   .tf32 = tf32,
                                   .models = 1,
                                   .batch = batch,
                                   .directions = directions,
                                   .hidden = hidden};
  recurrence::Kernels kernels;
  recurrence::Plan plan;
  ThrowIfFailed(KernelsFor(sweep, kernels));
  ThrowIfFailed(ChoosePlan(sweep, kernels, plan));
  return static_cast<int>(plan.path);
}

// For tests. Without its shared memory, CUDA refuses to launch the kernel of a bfloat16 LSTM's
// forward pass on the step path of the first GPU.
void WithholdSharedMemory(bool withholds) {
  recurrence::Kernels kernels;
  recurrence::Capacity capacity;
  ThrowIfFailed(KernelsFor({.cell = recurrence::Cell::kLstm, .dtype = DType::kBFloat16}, kernels));
  ThrowIfFailed(FindCapacity(kernels, capacity));
  ThrowIfFailed(
      cuda::Check(cudaFuncSetAttribute(kernels.step, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       withholds ? 0 : capacity.shared_bytes)));
}

}  // namespace

NB_MODULE(_cuda, module) {
  Describe<CudaBackend>(module);
  module.def("recurrence_path", RecurrencePath);
  module.def("withhold_shared_memory", WithholdSharedMemory);
  module.def("recorded_calls", [] { return recorded_calls.load(); });
  module.attr("build_option") = JAXOPS_CUDA;
  module.attr("architectures") = JAXOPS_CUDA_ARCHITECTURES;
  module.attr("cuda_version") = nb::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

}  // namespace jaxops
