// Where the partial sums of dh go, in the backward pass on a cluster. A slab is 16 units of dh.
//
// From mma, a lane has units `line` and `line + 8` of a slab, for sequences `2 * quarter` and the
// next. It sends those 16 bytes to four neighbouring threads, so a warp's cells are one slab of two
// sequences. An odd last sequence would leave half of them unused, and their traffic bounds a step.
// So its lanes fill the gaps with the block's other slab, and one warp has all its cells.
#pragma once

#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/math.cuh"

namespace jaxops::recurrence {

// A warp computes up to `kSlabs`.
template <int kSlabs>
class SlabLayout {
 public:
  // Of one of a warp's slabs, for this lane.
  struct Route {
    int first_unit;  // past the last unit if there is no such slab
    int owner;       // its block, or -1 if this lane has nothing to send
    int thread;      // there: the first of the four
  };

  __device__ SlabLayout(const Sweep& sweep, const Plan& plan, const Group& group)
      : sweep_(sweep),
        plan_(plan),
        group_(group),
        slabs_a_block_(plan.units / kWarpUnits),
        is_packed_(kSlabs > 1 && slabs_a_block_ == 2 && plan.sequences % 2 == 1) {}

  // Whether this lane's slabs 2i and 2i + 1 share one send.
  __device__ bool PacksSends() const { return IsPacked(Quarter()); }

  // Of this thread's cell. It may be past the tile's last sequence.
  __device__ int Sequence() const {
    return 2 * CellQuarter() + (IsPacked(CellQuarter()) ? WarpOfQuarter() : Quarter() % 2);
  }
  __device__ int UnitInBlock() const {
    const int slab = IsPacked(CellQuarter()) ? Quarter() % 2 : WarpOfQuarter();
    return slab * kWarpUnits + Quarter() / 2 * 8 + Line();
  }

  // The threads of this block that each block sends to.
  __device__ int ReceivingThreads() const {
    const int units = sweep_.hidden - group_.first_unit;
    const int slabs = Min<int>(slabs_a_block_, CeilDiv(units, kWarpUnits));
    const int warps =
        slabs * (plan_.sequences / 2) + (is_packed_ ? 1 : slabs * (plan_.sequences % 2));
    return warps * cuda::kWarpSize;
  }

  // By the whole warp.
  __device__ Route RouteOf(int i) const {
    const int all_slabs = CeilDiv(sweep_.hidden, kWarpUnits);
    const int count = is_packed_ ? 2 * plan_.blocks : all_slabs;
    const int warp = cuda::Warp();
    const int number = is_packed_ ? 2 * (warp + i / 2 * kWarps) + i % 2 : warp + i * kWarps;
    // Blocks start at different slabs, so that they do not all send to the same one at once.
    const int slab = (number + group_.first_unit / kWarpUnits + slabs_a_block_) % count;
    const bool exists = number < count && slab < all_slabs;
    const bool sends = exists && 2 * Quarter() < plan_.sequences && !(PacksSends() && i % 2 == 1);
    const int receiver = Quarter() * slabs_a_block_ + slab % slabs_a_block_;
    return {exists ? slab * kWarpUnits : sweep_.hidden, sends ? slab / slabs_a_block_ : -1,
            receiver * cuda::kWarpSize + 4 * Line()};
  }

 private:
  __device__ bool IsPacked(int quarter) const {
    return is_packed_ && quarter == plan_.sequences / 2;
  }

  // The lanes of one quarter send to as many warps as a block has slabs.
  __device__ int CellQuarter() const { return threadIdx.x / cuda::kWarpSize / slabs_a_block_; }
  __device__ int WarpOfQuarter() const { return threadIdx.x / cuda::kWarpSize % slabs_a_block_; }

  const Sweep& sweep_;
  const Plan& plan_;
  const Group& group_;
  int slabs_a_block_;
  bool is_packed_;
};

}  // namespace jaxops::recurrence
