// Sums over all units of a sequence on the grid path, through the L2 cache.
//
// Sixteen lanes add up their units and write that to their slot, and then read all the slots of
// their sequence, in a fixed order. Each value shares a word with the number of its exchange, which
// readers poll for. A wider vector would not do: the assembler splits a load that it partly needs.
// Two boxes are enough, since a warp writes for one exchange after reading all of the last.
#pragma once

#include "recurrence/cuda/math.cuh"
#include "recurrence/cuda/pass.cuh"

namespace jaxops::recurrence {

class GridSums {
 public:
  __device__ GridSums(const Sweep& sweep, const Plan& plan, Seat seat)
      : is_real_(seat.unit < sweep.units),
        slots_(CeilDiv(sweep.hidden, kWarpUnits)),
        own_slot_(seat.unit / kWarpUnits) {
    const int sequence = threadIdx.x / plan.units;
    // Nobody waits for lanes without a slot, so they must not wait either: they could miss a box.
    has_slot_ = own_slot_ < slots_ && sequence < plan.sequences;
    const int row = blockIdx.x / plan.blocks * plan.sequences + sequence;
    boxes_ = static_cast<uint64_t*>(sweep.sum_boxes) + row * kGridSumsWords * slots_;
  }

  // Replaces up to four values by their sums. Every warp with cells must call it.
  template <int kCount>
  __device__ void Sum(float (&values)[kCount]) const {
    const uint32_t tag = ++uses_;
    uint64_t* const box = boxes_ + tag % 2 * (kGridSumsWords / 2) * slots_;
    const int member = threadIdx.x % kWarpUnits;
    cuda::Each<kCount>([&](int i) {
      const uint32_t bits = __float_as_uint(OverMembers(is_real_ ? values[i] : 0));
      if (has_slot_ && member == 0) Store(box + i * slots_ + own_slot_, uint64_t{tag} << 32 | bits);
    });

    float totals[kCount] = {};
#pragma unroll 1
    for (int first = member; has_slot_ && first < slots_; first += kAtOnce * kWarpUnits) {
      uint64_t words[kAtOnce * kCount];
      for (bool is_missing = true; is_missing;) {
        cuda::Each<kAtOnce * kCount>([&](int i) {
          const int slot = first + i / kCount * kWarpUnits;
          words[i] = slot < slots_ ? Load(box + i % kCount * slots_ + slot) : uint64_t{tag} << 32;
        });
        is_missing = false;
        cuda::Each<kAtOnce * kCount>([&](int i) { is_missing |= words[i] >> 32 != tag; });
      }
      cuda::Each<kAtOnce * kCount>([&](int i) { totals[i % kCount] += __uint_as_float(words[i]); });
    }
    cuda::Each<kCount>([&](int i) { values[i] = OverMembers(totals[i]); });
  }

 private:
  static constexpr int kAtOnce = 2;  // slots that a lane has in flight

  __device__ static uint64_t Load(const uint64_t* address) {
    uint64_t word;
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
    return word;
  }

  __device__ static void Store(uint64_t* address, uint64_t word) {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
  }

  __device__ static float OverMembers(float value) {
    cuda::Each<4>([&](int i) { value += __shfl_xor_sync(cuda::kAllLanes, value, 1 << i); });
    return value;
  }

  bool is_real_, has_slot_;
  int slots_, own_slot_;
  uint64_t* boxes_;
  mutable uint32_t uses_ = 0;
};

}  // namespace jaxops::recurrence
