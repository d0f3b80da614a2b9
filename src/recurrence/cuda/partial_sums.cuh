// Carries a step's product from the warps that computed its splits to the threads that run its
// cells, through shared memory. The splits are added in a fixed order.
#pragma once

#include "cuda/pinned.cuh"
#include "cuda/vector.cuh"
#include "recurrence/cuda/math.cuh"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// Laid out as [splits, sequences, units and padding] of Slot, at the start of shared memory.
template <typename Real, int kRows, int kSequences = kTileSequences>
class PartialSums {
 public:
  using Slot = cuda::Vector<Real, kRows == 3 ? 4 : kRows>;

  // This warp writes `split` of the 16 units from `first_unit`; this thread reads `unit`.
  __device__ PartialSums(int units, int split, int first_unit, int unit, int sequence)
      : pitch_(cuda::Pinned<int>(SumsPitch(units, kRows) * sizeof(Slot))),
        written_((split * kSequences + 2 * Quarter()) * pitch_ +
                 (first_unit + Line()) * sizeof(Slot)),
        read_(sequence * pitch_ + unit * sizeof(Slot)) {}

  // The bytes that so many sequences take, for the offsets below.
  __device__ int Bytes(int sequences) const { return sequences * pitch_; }

  // As a product's Finish gives them. Further rows are left out.
  __device__ void Write(int offset, const Real (*values)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      written_.Store(offset + i % 2 * pitch_ + i / 2 * 8 * sizeof(Slot),
                     Slot::Of([&](int row) { return values[Min(row, kRows - 1)][i]; }));
    }
  }

  // `splits` is a power of two, so that each case can issue all of its loads at once.
  __device__ void Read(int offset, int splits, Real (&product)[kRows]) const {
    if (splits >= 4) {
      splits == 4 ? Add<4>(offset, product) : Add<8>(offset, product);
    } else {
      splits == 2 ? Add<2>(offset, product) : Add<1>(offset, product);
    }
  }

 private:
  template <int kSplits>
  __device__ void Add(int offset, Real (&sum)[kRows]) const {
    if constexpr (kSplits == 1) {
      const Slot slot = read_.Load<Slot>(offset);
#pragma unroll
      for (int row = 0; row < kRows; ++row) sum[row] = slot[row];
    } else {
      Real rest[kRows];
      Add<kSplits / 2>(offset, sum);
      Add<kSplits / 2>(offset + Bytes(kSplits / 2 * kSequences), rest);
#pragma unroll
      for (int row = 0; row < kRows; ++row) sum[row] += rest[row];
    }
  }

  int pitch_;
  cuda::SharedPlace written_, read_;
};

}  // namespace jaxops::recurrence
