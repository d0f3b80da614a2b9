#include "recurrence/cuda/engine.h"

#include <utility>

#include "cuda/alignment.h"
#include "cuda/check.h"
#include "recurrence/cuda/capacity.h"
#include "recurrence/cuda/kernels.h"

namespace jaxops::recurrence {
namespace {

Status LaunchGroups(Sweep sweep, Plan plan, int64_t groups, int argument, cudaStream_t stream) {
  if (groups * plan.blocks > INT32_MAX) {
    return Status::Error("the call needs more than 2^31 CUDA blocks");
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeCooperative},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  const unsigned cluster_blocks = plan.path == Path::kCluster ? plan.blocks
                                  : plan.is_paired            ? 2
                                                              : 0;
  attributes[0].val.cooperative = plan.path == Path::kGrid;
  attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = dim3(groups * plan.blocks),
                                     .blockDim = dim3(kThreads),
                                     .dynamicSmemBytes = static_cast<size_t>(plan.shared_bytes),
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = cluster_blocks ? 2u : 1u};
  void* arguments[] = {&sweep, &plan, &argument};
  return cuda::Check(cudaLaunchKernelExC(&config, plan.kernel, arguments));
}

Status Launch(const Sweep& sweep, const Kernels& kernels, const Plan& plan, cudaStream_t stream) {
  if (plan.path == Path::kCluster) {
    // Clusters do not wait for each other, so they may run in waves.
    return LaunchGroups(sweep, plan, plan.groups, 0, stream);
  }
  if (plan.path == Path::kGrid) {
    const int64_t rows = int64_t{sweep.models} * sweep.time * sweep.batch * sweep.directions;
    JAXOPS_TRY(cuda::Check(cudaMemsetAsync(sweep.messages, kUnwrittenByte,
                                           rows * sweep.hidden * kernels.message_bytes, stream)));
    for (int64_t first = 0; first < plan.groups; first += plan.resident_groups) {
      const int64_t groups = Min(plan.resident_groups, plan.groups - first);
      JAXOPS_TRY(LaunchGroups(sweep, plan, groups, first, stream));
    }
    return Status::Ok();
  }
  for (int step = 0; step < sweep.time; ++step) {
    JAXOPS_TRY(LaunchGroups(sweep, plan, plan.groups, step, stream));
  }
  return Status::Ok();
}

Status AlignIfThereIsRoom(const void*& array, int64_t bytes, Workspace& workspace,
                          cudaStream_t stream) {
  char* copy;
  if (cuda::AreAligned({array}) || !workspace.Take(bytes, copy).ok()) return Status::Ok();
  return cuda::Check(
      cudaMemcpyAsync(copy, std::exchange(array, copy), bytes, cudaMemcpyDeviceToDevice, stream));
}

}  // namespace

Status KernelsFor(const Sweep& sweep, Kernels& kernels) {
  Kernels (*find)(Cell, bool, bool);
  switch (sweep.dtype) {
    case DType::kFloat16:
      find = FindKernels<Precision::kFloat16>;
      break;
    case DType::kBFloat16:
      find = FindKernels<Precision::kBFloat16>;
      break;
    case DType::kFloat32:
      find = sweep.tf32 ? FindKernels<Precision::kTf32> : FindKernels<Precision::kFloat32>;
      break;
    case DType::kFloat64:
      find = FindKernels<Precision::kFloat64>;
      break;
    default:
      return Status::Error("there is no kernel for this dtype");
  }
  kernels = find(sweep.cell, sweep.backward, sweep.cuts);
  return Status::Ok();
}

Status Run(Sweep sweep, Workspace workspace, cudaStream_t stream) {
  if (sweep.models == 0 || sweep.batch == 0 || sweep.hidden == 0) {
    return Status::Ok();
  }
  Kernels kernels;
  Capacity capacity;
  Plan plan;
  JAXOPS_TRY(KernelsFor(sweep, kernels));
  JAXOPS_TRY(FindCapacity(kernels, capacity));

  const int64_t layers = int64_t{sweep.models} * sweep.directions;
  const int64_t messages_bytes = layers * sweep.hidden * kernels.message_bytes;  // one for each
  JAXOPS_TRY(
      AlignIfThereIsRoom(sweep.first_message, messages_bytes * sweep.batch, workspace, stream));
  JAXOPS_TRY(AlignIfThereIsRoom(sweep.weights, messages_bytes * sweep.hidden * kernels.rows,
                                workspace, stream));
  // All else is read and written an element at a time anyway.
  if (!cuda::AreAligned({sweep.weights, sweep.first_message,
                         sweep.backward ? nullptr : sweep.inputs, sweep.messages, sweep.slopes,
                         sweep.links, sweep.input_gradients})) {
    sweep.path = Path::kStep;
    kernels.step = kernels.unaligned_step;
  }
  JAXOPS_TRY(ChoosePlan(sweep, kernels, capacity, plan));
  return Launch(sweep, kernels, plan, stream);
}

}  // namespace jaxops::recurrence
