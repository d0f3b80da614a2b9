#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/status.h"
#include "cuda/check.h"
#include "cuda/room.h"
#include "cuda/thread.cuh"

namespace jaxops::cuda {

constexpr int kBlockSize = 256;
// 48 KiB and the 99 KiB that every GPU from sm_80 on allows, less room for static variables.
constexpr int kSharedBytesWithoutOptIn = 38 * 1024;
constexpr int kMaxSharedBytes = 89 * 1024;

// Grids are one-dimensional, since only x may pass 65,535.
struct Grid {
  int64_t blocks;
  int shared_bytes = 0;
  int block_size = kBlockSize;
  bool is_cooperative = false;  // all blocks run at once, so they may wait for each other
};

inline Status CountMultiprocessors(int& count) {
  int device;
  JAXOPS_TRY(Check(cudaGetDevice(&device)));
  return Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
}

// The most blocks that a cooperative launch of `kernel` should have.
template <typename Kernel>
Status CountResidentBlocks(Kernel* kernel, const Grid& grid, int64_t& blocks) {
  int device, can_cooperate, multiprocessors, on_each;
  JAXOPS_TRY(Check(cudaGetDevice(&device)));
  JAXOPS_TRY(Check(cudaDeviceGetAttribute(&can_cooperate, cudaDevAttrCooperativeLaunch, device)));
  JAXOPS_TRY(CountMultiprocessors(multiprocessors));
  JAXOPS_TRY(Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, kernel, grid.block_size,
                                                                 grid.shared_bytes)));
  blocks = can_cooperate ? LeavingRoom(multiprocessors) * on_each : 0;
  return Status::Ok();
}

template <typename... Parameters, typename... Arguments>
Status Launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
              const Arguments&... arguments) {
  if (grid.blocks == 0) return Status::Ok();
  if (grid.blocks > INT32_MAX) return Status::Error("the call needs more than 2^31 CUDA blocks");
  if (grid.shared_bytes > kSharedBytesWithoutOptIn) {
    // Always the same limit, so that calls from several threads cannot lower it for each other.
    JAXOPS_TRY(Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          kMaxSharedBytes)));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.block_size);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute cooperative = {.id = cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  config.attrs = &cooperative;
  config.numAttrs = grid.is_cooperative;
  return Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jaxops::cuda
