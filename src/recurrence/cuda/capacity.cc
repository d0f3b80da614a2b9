#include "recurrence/cuda/capacity.h"

#include <map>
#include <mutex>
#include <utility>

#include "cuda/check.h"

namespace jaxops::recurrence {
namespace {

using cuda::Check;

Status AllowSharedBytes(const void* kernel, int bytes) {
  return Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

Status CountClusters(const void* kernel, int shared_bytes, unsigned most_blocks, int* counts) {
  cudaFuncAttributes compiled;
  JAXOPS_TRY(Check(cudaFuncGetAttributes(&compiled, kernel)));
  if (compiled.ptxVersion < 90) return Status::Ok();  // Built from older PTX, the kernel is empty.
  JAXOPS_TRY(AllowSharedBytes(kernel, shared_bytes));
  JAXOPS_TRY(
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)));
  for (unsigned blocks = 2; blocks <= most_blocks; ++blocks) {
    cudaLaunchAttribute size = {.id = cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {blocks, 1, 1};
    const cudaLaunchConfig_t config = {.gridDim = dim3(blocks),
                                       .blockDim = dim3(kThreads),
                                       .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                       .attrs = &size,
                                       .numAttrs = 1};
    // A size that the device does not offer is an error.
    if (cudaOccupancyMaxActiveClusters(&counts[blocks], kernel, &config)) {
      cudaGetLastError();
      counts[blocks] = 0;
    }
  }
  return Status::Ok();
}

Status AskDriver(int device, const Kernels& kernels, Capacity& capacity) {
  const auto ask = [&](cudaDeviceAttr attribute, int& value) {
    return Check(cudaDeviceGetAttribute(&value, attribute, device));
  };
  int multiprocessors, has_clusters, has_cooperation;
  capacity = {};
  JAXOPS_TRY(ask(cudaDevAttrMaxSharedMemoryPerBlockOptin, capacity.shared_bytes));
  JAXOPS_TRY(ask(cudaDevAttrMultiProcessorCount, multiprocessors));
  JAXOPS_TRY(ask(cudaDevAttrClusterLaunch, has_clusters));
  JAXOPS_TRY(ask(cudaDevAttrCooperativeLaunch, has_cooperation));
  JAXOPS_TRY(AllowSharedBytes(kernels.step, capacity.shared_bytes));
  JAXOPS_TRY(AllowSharedBytes(kernels.unaligned_step, capacity.shared_bytes));
  if (const void* kernel = kernels.grid[0].kernel; kernel && has_cooperation) {
    int blocks;
    JAXOPS_TRY(AllowSharedBytes(kernel, capacity.shared_bytes));
    JAXOPS_TRY(Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kThreads,
                                                                   capacity.shared_bytes)));
    capacity.cooperative_blocks[0] = blocks * multiprocessors;
  }
  if (const void* kernel = kernels.grid[1].kernel; kernel && has_cooperation && has_clusters) {
    int clusters[3] = {};
    JAXOPS_TRY(CountClusters(kernel, capacity.shared_bytes, 2, clusters));
    capacity.cooperative_blocks[1] = 2 * clusters[2];
  }
  for (int kind = 0; has_clusters && kind < kClusterKinds; ++kind) {
    if (!kernels.cluster[kind]) continue;
    JAXOPS_TRY(CountClusters(kernels.cluster[kind], ClusterSharedBytes(kernels, capacity, kind),
                             kMaxClusterBlocks, capacity.clusters[kind]));
  }
  return Status::Ok();
}

}  // namespace

Status FindCapacity(const Kernels& kernels, Capacity& capacity) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, const void*>, Capacity>;
  int device;
  JAXOPS_TRY(Check(cudaGetDevice(&device)));
  const std::pair key = {device, kernels.grid[0].kernel ? kernels.grid[0].kernel : kernels.step};
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) {
    capacity = found->second;
    return Status::Ok();
  }
  JAXOPS_TRY(AskDriver(device, kernels, capacity));
  known[key] = capacity;
  return Status::Ok();
}

}  // namespace jaxops::recurrence
