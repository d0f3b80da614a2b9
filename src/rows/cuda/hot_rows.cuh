// A block's own sums for the rows that many of its entries name, in shared memory.
//
// Atomic additions to one address wait for each other, so in the GPU's memory a frequent id would
// take all the time. A block adds to such a row there only once, at its end.
#pragma once

#include <bit>

#include "core/arithmetic.h"
#include "cuda/launch.cuh"

namespace jaxops::rows {

constexpr uint32_t kNoRow = ~0u;

// Shared memory holds [slots, vector size, replicas, lanes] sums, and then each slot's row.
struct HotRowsPlan {
  int slot_bits;
  int lanes;     // that share a row, each with one vector
  int replicas;  // so that the entries of one warp do not compete for a sum
  bool holds_every_row;

  __host__ __device__ int slots() const { return 1 << slot_bits; }
  __host__ __device__ int slot_lanes() const { return replicas * lanes; }
};

template <typename Sum, int kSize>
class HotRows {
 public:
  static HotRowsPlan Plan(int64_t rows, int64_t block_entries, int lanes) {
    constexpr int kCapacity = 16 * 1024 / sizeof(Sum) / kSize;
    // With fewer, a warp's entries would wait too long for each other at a frequent id.
    constexpr int kLeastReplicas = 8;
    const int groups = cuda::kWarpSize / lanes;
    const int row_bits = std::bit_width<uint64_t>(rows - 1);
    // Where the block has entries for all rows, they are worth twice the memory.
    const int replicas = Min((2 * kCapacity >> Min(row_bits, 30)) / lanes, groups);
    if (rows <= block_entries / 4 && replicas >= Min(kLeastReplicas, groups)) {
      return {row_bits, lanes, replicas, true};
    }
    const int slot_bits = std::bit_width<unsigned>(kCapacity / (groups * lanes)) - 1;
    return {slot_bits, lanes, groups, false};
  }

  static int SharedBytes(const HotRowsPlan& plan) {
    return plan.slots() * (kSize * plan.slot_lanes() * sizeof(Sum) + sizeof(uint32_t));
  }

  __device__ explicit HotRows(const HotRowsPlan& plan)
      : plan_(plan),
        sums_(reinterpret_cast<Sum*>(cuda::DynamicSharedMemory())),
        rows_(reinterpret_cast<uint32_t*>(sums_ + plan.slots() * kSize * plan.slot_lanes())) {}

  // Gives slots to the rows that several threads have as their `sample`, which may be kNoRow. Says
  // whether those are enough to be worth it. All threads must call it.
  __device__ bool Choose(uint32_t sample) const {
    // Of 256 samples, a row with a share of 4% has so many after its first two. So have evenly
    // spread ids, if there are under 500 rows.
    constexpr int kLeastRecurrences = 8;
    __shared__ uint32_t seen[cuda::kBlockSize];
    seen[threadIdx.x] = kNoRow;
    for (int slot = threadIdx.x; slot < plan_.slots(); slot += cuda::kBlockSize) {
      rows_[slot] = plan_.holds_every_row ? slot : kNoRow;
    }
    if (!plan_.holds_every_row) {
      __syncthreads();
      const bool repeats =
          sample != kNoRow && atomicExch(seen + (Hash(sample) >> 24), sample) == sample;
      const bool recurs = repeats && atomicExch(rows_ + SlotOf(sample), sample) == sample;
      if (__syncthreads_count(recurs) < kLeastRecurrences) return false;
    }
    const int count = plan_.slots() * kSize * plan_.slot_lanes();
    for (int i = threadIdx.x; i < count; i += cuda::kBlockSize) sums_[i] = 0;
    __syncthreads();
    return true;
  }

  // False if the row has no slot.
  __device__ bool TryAdd(uint32_t row, int slot_lane, const Sum (&values)[kSize]) const {
    const int slot = SlotOf(row);
    if (rows_[slot] != row) return false;
    Sum* first = sums_ + slot * kSize * plan_.slot_lanes() + slot_lane;
    cuda::Each<kSize>([&](int i) { atomicAdd(first + i * plan_.slot_lanes(), values[i]); });
    return true;
  }

  // Calls use(row, lane, totals) across the block, for each row with a slot. All threads must call
  // it.
  template <typename Use>
  __device__ void ForEachTotal(Use use) const {
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < plan_.slots() * plan_.lanes; item += cuda::kBlockSize) {
      const int slot = item / plan_.lanes, lane = item % plan_.lanes;
      if (rows_[slot] == kNoRow) continue;
      const Sum* first = sums_ + slot * kSize * plan_.slot_lanes() + lane;
      Sum totals[kSize] = {};
      // Each slot starts at another replica, which spreads a warp's reads over the banks.
      int replica = slot % plan_.replicas;
#pragma unroll 4
      for (int count = 0; count < plan_.replicas; ++count) {
        const Sum* sum = first + replica * plan_.lanes;
        cuda::Each<kSize>([&](int i) { totals[i] += sum[i * plan_.slot_lanes()]; });
        if (++replica == plan_.replicas) replica = 0;
      }
      use(rows_[slot], lane, totals);
    }
  }

 private:
  // Its high bits are the well mixed ones.
  __device__ static uint32_t Hash(uint32_t row) { return row * 0x9e3779b1u; }

  __device__ int SlotOf(uint32_t row) const {
    return plan_.holds_every_row ? row : Hash(row) >> (32 - plan_.slot_bits);
  }

  const HotRowsPlan& plan_;
  Sum* sums_;
  uint32_t* rows_;
};

}  // namespace jaxops::rows
