// Pairs of blocks on the grid path, each a cluster.
//
// In the backward pass a message has all gates, and reading it through the L2 cache bounds a wide
// layer's step. So each block of a pair reads half, multiplies that for the units of both, and
// sends the other its partial sums.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/pinned.cuh"
#include "recurrence/cuda/math.cuh"

namespace jaxops::recurrence {

// Turns alternate between two boxes. Every thread awaits each turn's, so none can send into a box
// that the other block still reads.
class PairInbox {
  static constexpr int kWarpBytes = cuda::kWarpSize * sizeof(uint4),
                       kBoxBytes = kWarps * kWarpBytes;

 public:
  // By the whole cluster. This thread reads the sums of `unit`, in the block, and `sequence`.
  __device__ PairInbox(const Plan& plan, int unit, int sequence)
      : sent_(plan.inbox + threadIdx.x * sizeof(uint4)),
        // The inverse of the order in which mma yields them.
        read_(plan.inbox + unit / kWarpUnits * kWarpBytes +
              (unit % 8 * 4 + sequence / 2) * sizeof(uint4) +
              (unit % kWarpUnits / 8 * 2 + sequence % 2) * sizeof(float)),
        barriers_(plan.inbox + 2 * kBoxBytes),
        split_bytes_(plan.units / kWarpUnits * kWarpBytes),
        splits_(plan.splits) {
    if (threadIdx.x < 2) cuda::InitBarrier(Barrier(threadIdx.x));
    cuda::SyncCluster();
  }

  __device__ void Send(int box, const float (&sums)[4]) const {
    const auto vector = cuda::Vector<float, 4>::Of([&](int i) { return sums[i]; });
    cuda::SendToBlock(~blockIdx.x & 1, sent_.Address(box * kBoxBytes), vector.words[0],
                      Barrier(box));
  }

  // By the whole block, after a barrier. `use` counts the earlier uses of this box.
  __device__ void Await(int box, int use) const {
    if (threadIdx.x == 0) cuda::ExpectBytes(Barrier(box), splits_ * split_bytes_);
    cuda::AwaitPhase(Barrier(box), use & 1);
  }

  __device__ float Sum(int box) const {
    float terms[kWarps] = {};
    cuda::Each<kWarps>([&](int split) {
      if (split < splits_)
        terms[split] =
            read_.Load<cuda::Vector<float, 1>>(box * kBoxBytes + split * split_bytes_)[0];
    });
    return ((terms[0] + terms[1]) + (terms[2] + terms[3])) +
           ((terms[4] + terms[5]) + (terms[6] + terms[7]));
  }

 private:
  __device__ uint32_t Barrier(int box) const { return barriers_.Address(box * sizeof(uint64_t)); }

  cuda::SharedPlace sent_, read_, barriers_;
  int split_bytes_, splits_;
};

struct NoInbox {
  __device__ NoInbox(const Plan&, int, int) {}
};

}  // namespace jaxops::recurrence
