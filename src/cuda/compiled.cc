// This uses the driver, since the runtime loads no code before CUDA 12.8. The driver is not linked,
// so that the module imports without one.
#include "cuda/compiled.h"

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <utility>

#include "cuda/check.h"

#define JAXOPS_DRIVER(name)                                                       \
  [] {                                                                            \
    static void* const function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name); \
    return reinterpret_cast<decltype(&name)>(function);                           \
  }()

namespace jaxops::cuda {
namespace {

Compiler compile = nullptr;

Status CheckDriver(CUresult result) {
  if (result == CUDA_SUCCESS) return Status::Ok();
  const char* reason = "unknown error";
  JAXOPS_DRIVER(cuGetErrorString)(result, &reason);
  return Status::Error(std::string("CUDA failed: ") + reason);
}

Status Load(const std::string& program, int device, CUfunction& kernel) {
  int major, minor, shared_bytes;
  JAXOPS_TRY(Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)));
  JAXOPS_TRY(Check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device)));
  JAXOPS_TRY(Check(
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
  std::string image;
  JAXOPS_TRY(compile(program, 10 * major + minor, image));

  CUmodule module;
  // The first call may come while XLA records a graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  JAXOPS_TRY(Check(cudaThreadExchangeStreamCaptureMode(&mode)));
  CUresult loaded = JAXOPS_DRIVER(cuModuleLoadData)(&module, image.c_str());
  if (!loaded) loaded = JAXOPS_DRIVER(cuModuleGetFunction)(&kernel, module, "jaxops_main");
  JAXOPS_TRY(Check(cudaThreadExchangeStreamCaptureMode(&mode)));
  JAXOPS_TRY(CheckDriver(loaded));

  const auto set = JAXOPS_DRIVER(cuFuncSetAttribute);
  JAXOPS_TRY(
      CheckDriver(set(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)));
  if (major < 9) return Status::Ok();
  return CheckDriver(set(kernel, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
}

}  // namespace

void SetCompiler(Compiler compiler) { compile = compiler; }

Status FindCompiled(const std::string& program, const void*& kernel) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, std::string>, CUfunction>;
  std::pair key = {0, program};
  JAXOPS_TRY(Check(cudaGetDevice(&key.first)));
  std::unique_lock lock(mutex);
  auto found = known.find(key);
  if (found == known.end()) {
    lock.unlock();  // Other calls go on meanwhile.
    CUfunction loaded;
    JAXOPS_TRY(Load(program, key.first, loaded));
    lock.lock();
    found = known.emplace(std::move(key), loaded).first;
  }
  kernel = found->second;
  return Status::Ok();
}

Status LaunchCompiled(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute));
  const dim3 grid = config->gridDim, block = config->blockDim;
  const CUlaunchConfig same = {grid.x,
                               grid.y,
                               grid.z,
                               block.x,
                               block.y,
                               block.z,
                               static_cast<unsigned>(config->dynamicSmemBytes),
                               config->stream,
                               reinterpret_cast<CUlaunchAttribute*>(config->attrs),
                               config->numAttrs};
  const auto function = static_cast<CUfunction>(const_cast<void*>(kernel));
  return CheckDriver(JAXOPS_DRIVER(cuLaunchKernelEx)(&same, function, arguments, nullptr));
}

}  // namespace jaxops::cuda
