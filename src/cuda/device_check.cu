#include "cuda/device_check.h"

#include <future>

#include "cuda/check.h"

namespace jaxops::cuda {
namespace {

// It has the architectures of every other kernel.
__global__ void Nothing() {}

Status LoadOn(int device) {
  cudaFuncAttributes attributes;
  JAXOPS_TRY(Check(cudaSetDevice(device)));
  return Check(cudaFuncGetAttributes(&attributes, Nothing));
}

}  // namespace

Status CheckDevice(int device) {
  // On a thread of its own, since the current device and the last error belong to the thread.
  return std::async(std::launch::async, LoadOn, device).get();
}

}  // namespace jaxops::cuda
