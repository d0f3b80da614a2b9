#include "cuda/branch.h"

#include <map>

#include "cuda/check.h"

namespace jaxops::cuda {
namespace {

struct Branch {
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;

  ~Branch() {
    if (event) cudaEventDestroy(event);
    if (stream) cudaStreamDestroy(stream);
  }
};

// Each thread has its own, since a stream belongs to one graph while that is being recorded.
Status FindBranch(Branch*& branch) {
  thread_local std::map<int, Branch> of_device;
  int device;
  JAXOPS_TRY(Check(cudaGetDevice(&device)));
  branch = &of_device[device];
  if (!branch->stream) {
    JAXOPS_TRY(Check(cudaStreamCreateWithFlags(&branch->stream, cudaStreamNonBlocking)));
  }
  if (branch->event) return Status::Ok();
  return Check(cudaEventCreateWithFlags(&branch->event, cudaEventDisableTiming));
}

Status Follow(cudaStream_t earlier, cudaStream_t later, cudaEvent_t event) {
  JAXOPS_TRY(Check(cudaEventRecord(event, earlier)));
  return Check(cudaStreamWaitEvent(later, event));
}

}  // namespace

Status Fork(cudaStream_t stream, cudaStream_t& branch) {
  Branch* found;
  JAXOPS_TRY(FindBranch(found));
  branch = found->stream;
  return Follow(stream, branch, found->event);
}

Status Join(cudaStream_t stream) {
  Branch* found;
  JAXOPS_TRY(FindBranch(found));
  return Follow(found->stream, stream, found->event);
}

}  // namespace jaxops::cuda
