#include "ffi/cuda_probes.h"

#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "cuda/alignment.h"
#include "cuda/check.h"
#include "ffi/target.h"
#include "recurrence/cuda/capacity.h"
#include "recurrence/cuda/engine.h"

namespace jaxops {
namespace {

namespace nb = nanobind;
using namespace recurrence;

void ThrowIfFailed(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

struct OnAStream {
  using Context = cudaStream_t;
  using ContextTag = ffi::PlatformStream<cudaStream_t>;
};

// Python cannot see whether XLA uses CUDA graphs. This target has the traits of all others, and
// gives true if it runs from a graph. `after` places it in the program.
Status IsRecorded(cudaStream_t stream, const NoAttributes&, Buffer /*after*/, Result flag) {
  cudaStreamCaptureStatus capture;
  JAXOPS_TRY(cuda::Check(cudaStreamIsCapturing(stream, &capture)));
  const bool is_recorded = capture == cudaStreamCaptureStatusActive;
  return cuda::Check(cudaMemsetAsync(flag->untyped_data(), is_recorded, 1, stream));
}

// Fills its result's first two bytes with how far its operand and its result are from alignment.
Status Misalignments(cudaStream_t stream, const NoAttributes&, Buffer operand, Result result) {
  char* out = DataOrNull<char>(*result);
  for (void* array : {operand.untyped_data(), result->untyped_data()}) {
    const int distance = reinterpret_cast<uintptr_t>(array) % cuda::kMaxAccessBytes;
    JAXOPS_TRY(cuda::Check(cudaMemsetAsync(out++, distance, 1, stream)));
  }
  return Status::Ok();
}

// What the driver would say of such a GPU. A cluster lies within one of its processing clusters,
// whose multiprocessors `cluster_groups` counts; it is empty for a GPU without clusters.
Capacity Imagined(const Kernels& kernels, int shared_bytes, int multiprocessors,
                  const std::vector<int>& cluster_groups) {
  Capacity capacity = {.shared_bytes = shared_bytes,
                       .cooperative_blocks = kernels.grid ? multiprocessors : 0};
  for (int kind = 0; kind < kClusterKinds; ++kind) {
    if (!kernels.cluster[kind]) continue;
    const int sharing =
        Min(kind == kSharing ? 2 : 1, shared_bytes / ClusterSharedBytes(kernels, capacity, kind));
    for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
      for (int size : cluster_groups) capacity.clusters[kind][blocks] += size * sharing / blocks;
    }
  }
  return capacity;
}

// Enums travel as their numbers. `gpu` has the arguments of Imagined, or none for the first GPU.
Plan PlanFor(int cell, bool backward, int dtype, bool tf32, int models, int batch, int directions,
             int hidden, nb::kwargs gpu) {
  const Sweep sweep = {.cell = static_cast<Cell>(cell),
                       .backward = backward,
                       .dtype = static_cast<DType>(dtype),
                       .tf32 = tf32,
                       .models = models,
                       .batch = batch,
                       .directions = directions,
                       .hidden = hidden};
  Kernels kernels;
  Capacity capacity;
  Plan plan;
  ThrowIfFailed(KernelsFor(sweep, kernels));
  if (gpu.size() == 0) {
    ThrowIfFailed(FindCapacity(kernels, capacity));
  } else {
    capacity =
        Imagined(kernels, nb::cast<int>(gpu["shared_bytes"]), nb::cast<int>(gpu["multiprocessors"]),
                 nb::cast<std::vector<int>>(gpu["cluster_groups"]));
  }
  ThrowIfFailed(ChoosePlan(sweep, kernels, capacity, plan));
  return plan;
}

// Without its shared memory, CUDA refuses to launch the kernel of a bfloat16 LSTM's forward pass on
// the step path of the first GPU.
void WithholdSharedMemory(bool withholds) {
  Kernels kernels;
  Capacity capacity;
  ThrowIfFailed(KernelsFor({.cell = Cell::kLstm, .dtype = DType::kBFloat16}, kernels));
  ThrowIfFailed(FindCapacity(kernels, capacity));
  ThrowIfFailed(
      cuda::Check(cudaFuncSetAttribute(kernels.step, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       withholds ? 0 : capacity.shared_bytes)));
}

}  // namespace

void AddProbes(nb::module_ probes) {
  nb::class_<Plan>(probes, "Plan")
      .def_prop_ro("path", [](const Plan& plan) { return static_cast<int>(plan.path); })
      .def_prop_ro("has_kernel", [](const Plan& plan) { return plan.kernel != nullptr; })
      .def_ro("units", &Plan::units)
      .def_ro("blocks", &Plan::blocks)
      .def_ro("splits", &Plan::splits)
      .def_ro("chunks", &Plan::chunks)
      .def_ro("tiles", &Plan::tiles)
      .def_ro("sequences", &Plan::sequences)
      .def_ro("parts", &Plan::parts)
      .def_ro("groups", &Plan::groups)
      .def_ro("resident_groups", &Plan::resident_groups)
      .def_ro("shared_bytes", &Plan::shared_bytes);
  probes.def("recurrence_plan", PlanFor);
  probes.def("withhold_shared_memory", WithholdSharedMemory);
  for (const Target& target : {MakeTarget<OnAStream, IsRecorded>("is_recorded"),
                               MakeTarget<OnAStream, Misalignments>("misalignments")}) {
    probes.attr(target.name) = nb::capsule(reinterpret_cast<void*>(target.handler));
  }
}

}  // namespace jaxops
