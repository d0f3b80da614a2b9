// Gathers the messages of a warp's threads into 16-byte vectors.
#pragma once

#include "cuda/pinned.cuh"
#include "recurrence/contract.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// The 8 threads of an octet have adjacent units of one sequence, so their vectors are adjacent too.
template <typename Message>
class Outbox {
 public:
  static constexpr int kOctetVectors = kUnitAlignment * sizeof(Message) / sizeof(uint4);

  // This lane collects the given vector of the given octet of its warp.
  __device__ Outbox(const Plan& plan, int octet, int vector)
      : own_(plan.outbox + threadIdx.x * sizeof(Message)),
        collected_(plan.outbox + ((threadIdx.x / cuda::kWarpSize * 4 + octet) * kOctetVectors + vector) * sizeof(uint4)) {}

  // By the whole warp, and once between two of the block's barriers.
  __device__ uint4 Collect(Message message) const {
    if constexpr (sizeof(Message) == sizeof(uint4)) {
      return message.words[0];  // Each lane is asked for its own.
    } else {
      own_.Store(0, message);
      __syncwarp();
      return collected_.Load<uint4>();
    }
  }

 private:
  cuda::SharedPlace own_, collected_;
};

}  // namespace jaxops::recurrence
