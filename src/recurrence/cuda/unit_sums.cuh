// Sums over all units of a sequence, for a cell that normalizes, on the cluster path.
//
// Eight lanes add up their units and send that to every block, where eight lanes add up what has
// come, in a fixed order. Two boxes are enough: a warp sends for one sum after reading the last.
#pragma once

#include "cuda/cluster.cuh"
#include "recurrence/cuda/math.cuh"
#include "recurrence/cuda/pass.cuh"

namespace jaxops::recurrence {

class UnitSums {
  static constexpr int kSlotBytes = kTileSequences * sizeof(uint4), kLines = 8;

 public:
  // By the whole block, before the cluster's first barrier. A unit's place among eight is Line().
  __device__ UnitSums(const Sweep& sweep, const Plan& plan, Seat seat)
      : is_real_(cuda::Pinned<int>(seat.unit < sweep.units)),
        slots_(cuda::Pinned(sweep.hidden / kLines)),
        blocks_(cuda::Pinned(
            seat.unit < sweep.hidden && seat.sequence < plan.sequences ? plan.blocks : 0)),
        expected_(cuda::Pinned<int>(threadIdx.x ? 0 : slots_ * plan.sequences * sizeof(uint4))),
        takes_part_(__any_sync(cuda::kAllLanes, blocks_)),
        sent_(Place(plan, seat.unit / kLines, seat.sequence)),
        read_(Place(plan, Line(), Min(seat.sequence, plan.sequences - 1))),
        barriers_(Place(plan, 0, 0) + 2 * kUnitSumsBoxBytes) {
    if (threadIdx.x < 2) cuda::InitBarrier(barriers_.Address(threadIdx.x * sizeof(uint64_t)));
  }

  // Replaces up to four values by their sums. Every warp with cells must call it.
  template <int kCount>
  __device__ void Sum(float (&values)[kCount]) const {
    if (!takes_part_) return;  // The others do not wait for it, so it could miss a phase.
    using Slot = cuda::Vector<float, 4>;
    const int box = uses_ % 2 * kUnitSumsBoxBytes;
    const uint32_t barrier = barriers_.Address(uses_ % 2 * sizeof(uint64_t));
    cuda::Each<kCount>([&](int i) { values[i] = OverLines(is_real_ ? values[i] : 0); });
    const Slot own = Slot::Of([&](int i) { return values[Min(i, kCount - 1)]; });
    cuda::Each<kMaxClusterBlocks / kLines>([&](int i) {
      const int rank = Line() + i * kLines;
      if (rank < blocks_) cuda::SendToBlock(rank, sent_.Address(box), own.words[0], barrier);
    });
    if (expected_ > 0) cuda::ExpectBytes(barrier, expected_);
    cuda::AwaitPhase(barrier, uses_++ / 2 % 2);

    float totals[kCount] = {};
    cuda::Each<kUnitSumsBoxBytes / kSlotBytes / kLines>([&](int round) {
      cuda::Vector<float, kCount == 3 ? 4 : kCount> terms = {};
      if (Line() + round * kLines < slots_)
        terms = read_.Load<decltype(terms)>(box + round * kLines * kSlotBytes);
      cuda::Each<kCount>([&](int i) { totals[i] += terms[i]; });
    });
    cuda::Each<kCount>([&](int i) { values[i] = OverLines(totals[i]); });
  }

 private:
  __device__ static int Place(const Plan& plan, int slot, int sequence) {
    return plan.shared_bytes - kUnitSumsBytes + slot * kSlotBytes + sequence * sizeof(uint4);
  }

  __device__ static float OverLines(float value) {
    cuda::Each<3>([&](int i) { value += __shfl_xor_sync(cuda::kAllLanes, value, 4 << i); });
    return value;
  }

  bool is_real_;
  int slots_, blocks_, expected_;
  bool takes_part_;
  cuda::SharedPlace sent_, read_, barriers_;
  mutable uint32_t uses_ = 0;
};

struct NoUnitSums {
  __device__ NoUnitSums(const Sweep&, const Plan&, Seat) {}
};

}  // namespace jaxops::recurrence
