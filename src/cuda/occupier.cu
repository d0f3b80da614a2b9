#include "cuda/launch.cuh"
#include "cuda/occupier.h"

namespace jaxops::cuda {
namespace {

constexpr int kMostBlocks = 256;
constexpr int64_t kMostCycles = 5'000'000'000;

// In the host's memory, which the GPU can reach.
struct Signals {
  int has_started[kMostBlocks];
  int is_released;
  int has_given_up;
};

volatile Signals* signals;
cudaStream_t stream;

__global__ void Hold(volatile Signals* signals) {
  signals->has_started[blockIdx.x] = true;
  const int64_t start = clock64();
  while (!signals->is_released) {
    if (clock64() - start < kMostCycles) continue;
    signals->has_given_up = true;
    return;
  }
}

}  // namespace

Status Occupy(int multiprocessors) {
  if (multiprocessors > kMostBlocks) return Status::Error("no GPU has so many multiprocessors");
  int device, shared_bytes;
  JAXOPS_TRY(Check(cudaGetDevice(&device)));
  // A block with all the shared memory has its multiprocessor to itself.
  JAXOPS_TRY(Check(
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
  JAXOPS_TRY(
      Check(cudaFuncSetAttribute(Hold, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes)));
  Signals* fresh;
  JAXOPS_TRY(Check(cudaHostAlloc(&fresh, sizeof(Signals), cudaHostAllocMapped)));
  *fresh = {};
  signals = fresh;
  JAXOPS_TRY(Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)));
  Hold<<<multiprocessors, 1, shared_bytes, stream>>>(signals);
  JAXOPS_TRY(Check(cudaGetLastError()));
  for (int block = 0; block < multiprocessors; ++block) {
    while (!signals->has_started[block] && cudaStreamQuery(stream) == cudaErrorNotReady) continue;
  }
  return Status::Ok();
}

Status Release(bool& were_held) {
  signals->is_released = true;
  JAXOPS_TRY(Check(cudaStreamSynchronize(stream)));
  were_held = !signals->has_given_up;
  JAXOPS_TRY(Check(cudaStreamDestroy(stream)));
  return Check(cudaFreeHost(const_cast<Signals*>(signals)));
}

}  // namespace jaxops::cuda
