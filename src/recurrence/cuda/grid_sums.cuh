// Sums over all units of a sequence on the grid path, through the L2 cache.
//
// Sixteen lanes add up their units and write that to their slot, and then read all the slots of
// their sequence, in a fixed order. Each value comes with the number of its exchange, which readers
// poll for. Two boxes are enough: a warp writes for one exchange after reading all of the last.
#pragma once

#include "recurrence/cuda/grid_messages.cuh"

namespace jaxops::recurrence {

class GridSums {
 public:
  __device__ GridSums(const Sweep& sweep, const Plan& plan, Seat seat)
      : is_real_(seat.unit < sweep.units), slots_(CeilDiv(sweep.hidden, kWarpUnits)) {
    const int slot = seat.unit / kWarpUnits, sequence = threadIdx.x / plan.units;
    // Nobody waits for lanes without a slot, so they must not wait either: they could miss a box.
    has_slot_ = slot < slots_ && sequence < plan.sequences;
    own_slot_ = slot;
    const int row = blockIdx.x / plan.blocks * plan.sequences + sequence;
    boxes_ = static_cast<uint4*>(sweep.sum_boxes) + row * kGridSumsVectors * slots_;
  }

  // Replaces up to four values by their sums. Every warp with cells must call it.
  template <int kCount>
  __device__ void Sum(float (&values)[kCount]) const {
    constexpr int kVectors = (kCount + 1) / 2;
    const uint32_t tag = ++uses_;
    uint4* const box = boxes_ + tag % 2 * (kGridSumsVectors / 2) * slots_;
    const int member = threadIdx.x % kWarpUnits;
    cuda::Each<kCount>([&](int i) { values[i] = OverMembers(is_real_ ? values[i] : 0); });
    cuda::Each<kVectors>([&](int i) {
      const uint4 own = {__float_as_uint(values[2 * i]),
                         __float_as_uint(values[Min(2 * i + 1, kCount - 1)]), tag, 0};
      if (has_slot_ && member == i) StoreAtomically(box + i * slots_ + own_slot_, own);
    });

    float totals[2 * kVectors] = {};
#pragma unroll 1
    for (int first = member; has_slot_ && first < slots_; first += kAtOnce * kWarpUnits) {
      uint4 terms[kAtOnce][kVectors] = {};
      for (bool is_missing = true; is_missing;) {
        ForEachTerm(terms, first,
                    [&](uint4& term, int place) { LoadAtomically(box + place, term); });
        is_missing = false;
        ForEachTerm(terms, first, [&](uint4& term, int) { is_missing |= term.z != tag; });
      }
      cuda::Each<kAtOnce * kVectors>([&](int i) {
        const uint4 term = terms[i / kVectors][i % kVectors];
        totals[i % kVectors * 2] += __uint_as_float(term.x);
        totals[i % kVectors * 2 + 1] += __uint_as_float(term.y);
      });
    }
    cuda::Each<kCount>([&](int i) { values[i] = OverMembers(totals[i]); });
  }

 private:
  static constexpr int kAtOnce = 2;  // slots that a lane has in flight

  // Calls `visit(term, its place in a box)` for those of the slots from `first` on that exist.
  template <int kVectors, typename Visit>
  __device__ void ForEachTerm(uint4 (&terms)[kAtOnce][kVectors], int first, Visit visit) const {
    cuda::Each<kAtOnce * kVectors>([&](int i) {
      const int slot = first + i / kVectors * kWarpUnits;
      if (slot < slots_) visit(terms[i / kVectors][i % kVectors], i % kVectors * slots_ + slot);
    });
  }

  __device__ static float OverMembers(float value) {
    cuda::Each<4>([&](int i) { value += __shfl_xor_sync(cuda::kAllLanes, value, 1 << i); });
    return value;
  }

  bool is_real_, has_slot_;
  int slots_, own_slot_;
  uint4* boxes_;
  mutable uint32_t uses_ = 0;
};

}  // namespace jaxops::recurrence
