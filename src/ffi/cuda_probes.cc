#include "ffi/cuda_probes.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "cuda/alignment.h"
#include "cuda/check.h"
#include "cuda/occupier.h"
#include "ffi/target.h"
#include "recurrence/cuda/capacity.h"
#include "recurrence/cuda/engine.h"
#include "recurrence/cuda/user_kernels.h"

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

// Fills its result's first byte with how far its operand is from alignment.
Status Misalignment(cudaStream_t stream, const NoAttributes&, Buffer operand, Result result) {
  const int distance = reinterpret_cast<uintptr_t>(operand.untyped_data()) % cuda::kMaxAccessBytes;
  return cuda::Check(cudaMemsetAsync(result->untyped_data(), distance, 1, stream));
}

std::vector<XLA_FFI_Handler*> handlers;  // in the order of the module's `targets`

// Calls a handler with one result at an odd address, which XLA cannot be made to give it. The last
// two attributes number the result and the handler. The last result is the room: an element longer
// at each end, where it is left with all bits set.
XLA_FFI_Error* ShiftResult(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handlers[0](frame);  // XLA asks for the traits
  XLA_FFI_CallFrame inner = *frame;
  const auto take_number = [&] {
    const auto* scalar = static_cast<XLA_FFI_Scalar*>(inner.attrs.attrs[--inner.attrs.size]);
    return *static_cast<int64_t*>(scalar->value);
  };
  XLA_FFI_Handler* handler = handlers.at(take_number());
  auto* result = static_cast<XLA_FFI_Buffer*>(inner.rets.rets[take_number()]);
  const Buffer room(static_cast<XLA_FFI_Buffer*>(inner.rets.rets[--inner.rets.size]));
  XLA_FFI_Stream_Get_Args context = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&context)) return error;
  const auto stream = static_cast<cudaStream_t>(context.stream);

  cudaMemsetAsync(room.untyped_data(), 0xff, room.size_bytes(), stream);
  void* data = static_cast<char*>(room.untyped_data()) + ffi::ByteWidth(room.element_type());
  std::swap(result->data, data);
  XLA_FFI_Error* error = handler(&inner);
  std::swap(result->data, data);
  return error;
}

// What the driver would say of such a GPU. A cluster lies within one of its processing clusters,
// whose multiprocessors `cluster_groups` counts; it is empty for a GPU without clusters.
Capacity Imagined(const Kernels& kernels, int shared_bytes, int multiprocessors,
                  const std::vector<int>& cluster_groups) {
  Capacity capacity = {.shared_bytes = shared_bytes,
                       .cooperative_blocks = {kernels.grid[0].kernel ? multiprocessors : 0}};
  for (int size : cluster_groups)
    capacity.cooperative_blocks[1] += kernels.grid[1].kernel ? size / 2 * 2 : 0;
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

// `gpu` has the arguments of Imagined, or none for the first GPU.
Capacity CapacityOf(const Kernels& kernels, const nb::kwargs& gpu) {
  if (gpu.size() > 0) {
    return Imagined(kernels, nb::cast<int>(gpu["shared_bytes"]),
                    nb::cast<int>(gpu["multiprocessors"]),
                    nb::cast<std::vector<int>>(gpu["cluster_groups"]));
  }
  Capacity capacity;
  ThrowIfFailed(FindCapacity(kernels, capacity));
  return capacity;
}

// Enums travel as their numbers.
Sweep SweepOf(int cell, bool backward, int dtype, bool tf32, int models, int batch, int directions,
              int hidden, int path, bool has_cuts) {
  static const uint32_t kCuts = 0;
  return {.cell = static_cast<Cell>(cell),
          .backward = backward,
          .dtype = static_cast<DType>(dtype),
          .tf32 = tf32,
          .path = static_cast<Path>(path),
          .models = models,
          .batch = batch,
          .directions = directions,
          .hidden = hidden,
          .cuts = has_cuts ? &kCuts : nullptr};
}

Plan PlanFor(const Sweep& sweep, nb::kwargs gpu) {
  Kernels kernels;
  Plan plan;
  ThrowIfFailed(KernelsFor(sweep, kernels));
  ThrowIfFailed(ChoosePlan(sweep, kernels, CapacityOf(kernels, gpu), plan));
  return plan;
}

// Also gives the program that NVRTC would get.
std::pair<Plan, std::string> UserPlanFor(const Sweep& sweep, const std::string& source,
                                         int source_format, int gates, bool has_sums,
                                         bool is_aligned, nb::kwargs gpu) {
  Kernels lstm, sizes;
  std::pair<Plan, std::string> found;
  const auto format = static_cast<SourceFormat>(source_format);
  ThrowIfFailed(KernelsFor(sweep, lstm));
  ThrowIfFailed(PlanUserCell({source.data(), std::ssize(source), format, gates, has_sums}, sweep,
                             CapacityOf(lstm, gpu), is_aligned, sizes, found.first, found.second));
  return found;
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

void AddProbes(nb::module_ probes, nb::dict targets) {
  for (const auto [name, handler] : targets) {
    handlers.push_back(reinterpret_cast<XLA_FFI_Handler*>(nb::cast<nb::capsule>(handler).data()));
  }

  nb::class_<Plan>(probes, "Plan")
      .def_prop_ro("path", [](const Plan& plan) { return static_cast<int>(plan.path); })
      .def_prop_ro("has_kernel", [](const Plan& plan) { return plan.kernel != nullptr; })
      .def_prop_ro("kind", [](const Plan& plan) { return static_cast<int>(plan.kind); })
      .def_ro("is_paired", &Plan::is_paired)
      .def_ro("units", &Plan::units)
      .def_ro("blocks", &Plan::blocks)
      .def_ro("splits", &Plan::splits)
      .def_ro("chunks", &Plan::chunks)
      .def_ro("tiles", &Plan::tiles)
      .def_ro("sequences", &Plan::sequences)
      .def_ro("parts", &Plan::parts)
      .def_ro("groups", &Plan::groups)
      .def_ro("resident_groups", &Plan::resident_groups)
      .def_ro("roomy_groups", &Plan::roomy_groups)
      .def_ro("shared_bytes", &Plan::shared_bytes);
  nb::class_<Sweep>(probes, "Sweep");
  probes.def("sweep", SweepOf);
  probes.def("recurrence_plan", PlanFor);
  probes.def("user_plan", UserPlanFor);
  probes.def("withhold_shared_memory", WithholdSharedMemory);
  probes.def("occupy", [](int multiprocessors) { ThrowIfFailed(cuda::Occupy(multiprocessors)); });
  probes.def("release", [] {
    bool were_held;
    ThrowIfFailed(cuda::Release(were_held));
    return were_held;
  });
  for (const Target& target :
       {MakeTarget<OnAStream, IsRecorded>("is_recorded"),
        MakeTarget<OnAStream, Misalignment>("misalignment"), Target{"shift_result", ShiftResult}}) {
    probes.attr(target.name) = nb::capsule(reinterpret_cast<void*>(target.handler));
  }
}

}  // namespace jaxops
