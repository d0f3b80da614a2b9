#include "recurrence/cuda/engine.h"

#include <future>
#include <utility>

#include "cuda/alignment.h"
#include "cuda/branch.h"
#include "cuda/check.h"
#include "cuda/compiled.h"
#include "recurrence/cuda/capacity.h"
#include "recurrence/cuda/kernels.h"
#include "recurrence/cuda/user_kernels.h"

namespace jaxops::recurrence {
namespace {

Status LaunchGroups(Sweep sweep, Plan plan, int64_t groups, int argument, cudaStream_t stream) {
  const unsigned blocks = plan.path == Path::kCluster ? ClusterBlocks(plan) : plan.blocks;
  if (groups * blocks > INT32_MAX) {
    return Status::Error("the call needs more than 2^31 CUDA blocks");
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeCooperative},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  const unsigned cluster_blocks = plan.path == Path::kCluster ? blocks : plan.is_paired ? 2 : 0;
  attributes[0].val.cooperative = plan.path == Path::kGrid;
  attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = dim3(groups * blocks),
                                     .blockDim = dim3(kThreads),
                                     .dynamicSmemBytes = static_cast<size_t>(plan.shared_bytes),
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = cluster_blocks ? 2u : 1u};
  void* arguments[] = {&sweep, &plan, &argument};
  if (plan.is_compiled_late) return cuda::LaunchCompiled(&config, plan.kernel, arguments);
  return cuda::Check(cudaLaunchKernelExC(&config, plan.kernel, arguments));
}

int64_t SumBoxBytes(const Sweep& sweep, const Plan& plan, int64_t groups) {
  const int64_t sequences = groups * plan.sequences;
  return sequences * CeilDiv(sweep.hidden, kWarpUnits) * kGridSumsWords * sizeof(uint64_t);
}

// Groups do not wait for each other, so those that fill the GPU go in two launches. Both run at
// once on an idle GPU, and in turn beside a collective.
Status LaunchWave(Sweep sweep, const Plan& plan, int64_t first, int64_t groups,
                  cudaStream_t stream) {
  if (sweep.sum_boxes) {
    const int64_t bytes = SumBoxBytes(sweep, plan, groups);
    JAXOPS_TRY(cuda::Check(cudaMemsetAsync(sweep.sum_boxes, 0, bytes, stream)));
  }
  if (groups <= Max<int64_t>(plan.roomy_groups, 1)) {
    return LaunchGroups(sweep, plan, groups, first, stream);
  }
  const int64_t half = groups / 2;
  cudaStream_t branch;
  JAXOPS_TRY(cuda::Fork(stream, branch));
  JAXOPS_TRY(LaunchGroups(sweep, plan, half, first, stream));
  if (sweep.sum_boxes) {
    sweep.sum_boxes = static_cast<char*>(sweep.sum_boxes) + SumBoxBytes(sweep, plan, half);
  }
  JAXOPS_TRY(LaunchGroups(sweep, plan, groups - half, first + half, branch));
  return cuda::Join(stream);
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
      JAXOPS_TRY(LaunchWave(sweep, plan, first, groups, stream));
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

bool IsEmpty(const Sweep& sweep) { return sweep.StateSize() == 0; }

Status AlignWhatFits(Sweep& sweep, int gates, Workspace& workspace, cudaStream_t stream) {
  const int64_t bytes = ByteWidth(sweep.dtype);
  const int64_t weights = int64_t{sweep.models} * sweep.directions * sweep.hidden * sweep.hidden;
  JAXOPS_TRY(AlignIfThereIsRoom(sweep.first_message, sweep.StateSize() * bytes, workspace, stream));
  return AlignIfThereIsRoom(sweep.weights, weights * gates * bytes, workspace, stream);
}

// All else is read and written an element at a time anyway.
bool AreVectorsAligned(const Sweep& sweep) {
  return cuda::AreAligned(
      {sweep.weights, sweep.first_message, sweep.messages, sweep.slopes, sweep.links});
}

Status Compile(const UserSource& cell, const Sweep& sweep, bool is_aligned, Kernels& sizes,
               Plan& plan) {
  Kernels lstm;
  Capacity capacity;
  std::string program;
  JAXOPS_TRY(KernelsFor(sweep, lstm));
  JAXOPS_TRY(FindCapacity(lstm, capacity));
  JAXOPS_TRY(PlanUserCell(cell, sweep, capacity, is_aligned, sizes, plan, program));
  plan.is_compiled_late = true;
  return cuda::FindCompiled(program, plan.kernel);
}

}  // namespace

Status KernelsFor(const Sweep& sweep, Kernels& kernels) {
  return DispatchPrecision(sweep, [&](auto all, const char*) {
    kernels = all.Find(sweep.cell, sweep.backward, sweep.cuts);
  });
}

Status Run(Sweep sweep, Workspace workspace, cudaStream_t stream) {
  if (IsEmpty(sweep)) return Status::Ok();
  Kernels kernels;
  Capacity capacity;
  Plan plan;
  JAXOPS_TRY(KernelsFor(sweep, kernels));
  JAXOPS_TRY(FindCapacity(kernels, capacity));
  const int gates = kernels.rows * kernels.message_bytes / ByteWidth(sweep.dtype);
  JAXOPS_TRY(AlignWhatFits(sweep, gates, workspace, stream));
  if (!AreVectorsAligned(sweep) ||
      !cuda::AreAligned({sweep.backward ? sweep.input_gradients : sweep.inputs})) {
    sweep.path = Path::kStep;
    kernels.step = kernels.unaligned_step;
  }
  JAXOPS_TRY(ChoosePlan(sweep, kernels, capacity, plan));
  return Launch(sweep, kernels, plan, stream);
}

Status Run(const UserSource& cell, Sweep sweep, Workspace workspace, cudaStream_t stream) {
  if (IsEmpty(sweep)) return Status::Ok();
  Kernels sizes;
  Plan plan;
  JAXOPS_TRY(AlignWhatFits(sweep, cell.gates, workspace, stream));
  JAXOPS_TRY(Compile(cell, sweep, AreVectorsAligned(sweep), sizes, plan));
  if (cell.has_sums && plan.path == Path::kGrid) {
    char* boxes;
    const int64_t groups = Min(plan.resident_groups, plan.groups);
    JAXOPS_TRY(workspace.Take(SumBoxBytes(sweep, plan, groups), boxes));
    sweep.sum_boxes = boxes;
  }
  return Launch(sweep, sizes, plan, stream);
}

Status MostClusterBlocks(int device, int& blocks) {
  const auto ask = [&] {
    Kernels kernels;
    Capacity capacity;
    JAXOPS_TRY(cuda::Check(cudaSetDevice(device)));
    JAXOPS_TRY(KernelsFor({.dtype = DType::kBFloat16}, kernels));
    JAXOPS_TRY(FindCapacity(kernels, capacity));
    blocks = kMaxClusterBlocks;
    while (blocks > 0 && capacity.clusters[kLarge][blocks] == 0) --blocks;
    return Status::Ok();
  };
  return std::async(std::launch::async, ask).get();  // The current device belongs to the thread.
}

}  // namespace jaxops::recurrence
