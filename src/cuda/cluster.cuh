// Messages between the blocks of a thread-block cluster, from sm_90 on. Addresses are those of
// the sender's own shared memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jaxops::cuda {

// Also orders the cluster's earlier writes to shared memory.
__device__ inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

// Among `kWarps` warps of one block. __syncthreads() has `id` 0.
template <int kWarps>
__device__ void SyncWarps(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(32 * kWarps) : "memory");
}

// A phase of the barrier ends when ExpectBytes has been called once, and that many have come.
__device__ inline void InitBarrier(uint32_t barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void ExpectBytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// It acquires at block scope, which is enough for bytes counted into the block's own shared memory.
// At cluster scope it would also wait for every open load from global memory.
__device__ inline void AwaitPhase(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Writes `value` to block `rank`, and counts its bytes at that block's barrier.
__device__ inline void SendToBlock(int rank, uint32_t address, uint4 value, uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 address, barrier;\n"
      "mapa.shared::cluster.u32 address, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [address], "
      "{%3, %4, %5, %6}, [barrier]; }" ::"r"(rank),
      "r"(address), "r"(barrier), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

}  // namespace jaxops::cuda
