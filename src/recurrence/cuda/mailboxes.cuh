// Where the blocks of a cluster leave data for each other.
//
// A tile has two boxes in each block, used in turn, each with a barrier that counts the bytes that
// have come. Two are enough: nobody sends for step s + 1 before hearing from all readers for step
// s, and they send that after reading step s - 1.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/pinned.cuh"
#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// They lie at the start of shared memory. The first data is for `kFirstStep`.
template <int kTiles, int kBoxBytes, int kFirstStep>
class Mailboxes {
 public:
  static constexpr int kBoxes = 2 * kTiles;
  static constexpr int kBytes = kBoxes * kBoxBytes + 128;

  __device__ static int Box(int tile, unsigned step) { return 2 * tile + (step & 1); }
  __device__ static int Offset(int tile, unsigned step) { return Box(tile, step) * kBoxBytes; }

  // By the whole cluster. Clears `shared_bytes`, which may be more than the boxes.
  __device__ Mailboxes(int shared_bytes, int bytes_a_step)
      : barriers_(kBoxes * kBoxBytes), expected_(cuda::Pinned(threadIdx.x ? 0 : bytes_a_step)) {
    for (int i = threadIdx.x; i * sizeof(uint4) < shared_bytes; i += kThreads) {
      reinterpret_cast<uint4*>(cuda::DynamicSharedMemory())[i] = {};
    }
    __syncthreads();
    if (threadIdx.x < kBoxes) cuda::InitBarrier(Barrier(threadIdx.x / 2, threadIdx.x));
    cuda::SyncCluster();
  }

  // Thread 0 must call it for each step, after awaiting the one before.
  __device__ void Expect(int tile, unsigned step) const {
    if (expected_ > 0) cuda::ExpectBytes(Barrier(tile, step), expected_);
  }

  // Returns at once for the step before the first.
  __device__ void Await(int tile, unsigned step) const {
    cuda::AwaitPhase(Barrier(tile, step), (step - kFirstStep) >> 1 & 1);
  }

  // `place` is in the first box.
  __device__ void Send(int tile, unsigned step, int rank, cuda::SharedPlace place,
                       uint4 data) const {
    cuda::SendToBlock(rank, place.Address(Offset(tile, step)), data, Barrier(tile, step));
  }

  // The loop over time, where `start(tile)` makes a Runner and `turn(tile, step, runner)` sends for
  // the next step. No block may exit while that is on its way to it. With `kInPairs`, a lone tile
  // takes two steps a round, so that each knows its box at compile time.
  template <bool kInPairs, typename Start, typename Turn>
  __device__ void RunTiles(const Plan& plan, const Group& group, Start start, Turn turn) const {
    unsigned steps = group.Steps(plan);
    auto first = start(0);
    // One loop with a branch would wait for its latest loads at every step.
    if (kTiles == 1 || plan.tiles == 1) {
      if (kInPairs) steps += steps % 2;  // A step past the end writes nothing.
#pragma unroll 1
      for (unsigned step = 0; step < steps; step += kInPairs ? 2 : 1) {
        turn(0, step, first);
        if constexpr (kInPairs) turn(0, step + 1, first);
      }
    } else {
      auto second = start(1);
#pragma unroll 1
      for (unsigned step = 0; step < steps; ++step) turn(0, step, first), turn(1, step, second);
      second.Finish();
      Await(1, steps);
    }
    first.Finish();
    Await(0, steps);
  }

 private:
  __device__ uint32_t Barrier(int tile, unsigned step) const {
    return barriers_.Address(Box(tile, step) * sizeof(uint64_t));
  }

  cuda::SharedPlace barriers_;
  int expected_;
};

}  // namespace jaxops::recurrence
