// The grid path's weights: a warp keeps its first chunks in registers, and the rest in shared
// memory.
#pragma once

#include "cuda/pinned.cuh"
#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

// A warp's place in the product: 16 units, and one split of the sum.
struct WarpShare {
  __device__ explicit WarpShare(const Plan& plan, bool is_paired)
      : split(cuda::Warp() / (plan.units / kWarpUnits)),
        first_unit(cuda::Warp() % (plan.units / kWarpUnits) * kWarpUnits),
        first_chunk((split + (is_paired ? blockIdx.x % 2 * plan.splits : 0)) * plan.chunks),
        has_work(split < plan.splits) {}

  int split, first_unit;  // in the block
  int first_chunk;
  bool has_work;
};

// A pair's two rows are the block's own units, and those of the other.
template <typename Pass, bool kIsPaired>
struct GridShape {
  static constexpr int kRows = kIsPaired ? 2 : Pass::kRows;
  // Half of a thread's registers hold weights; fewer where the window or the sums need more.
  static constexpr int kRegisterChunks =
      (Pass::Math::kTensor && Pass::kRows > 1 ? 128 : 96) / (8 * kRows);
  // A message is read a window of chunks at a time, each a trip to the L2 cache.
  static constexpr int kWindow =
      Pass::Math::kTensor ? (Pass::kRows == 1 ? 16 : 8) : kRegisterChunks;
  // With one row a unit, a chunk is too little work to pay for a branch.
  static constexpr int kBurst = Pass::kRows == 1 ? 4 / kRows : 1;
};

template <typename Pass, bool kIsPaired>
class GridWeights {
  using Shape = GridShape<Pass, kIsPaired>;
  static constexpr int kRows = Shape::kRows, kInRegisters = Shape::kRegisterChunks;
  static constexpr int kFragmentsBytes = kRows * kWarpUnits * kChunkBytes;

 public:
  // Several rows are independent sums already.
  using Sums = typename Pass::Math::template Sums<kRows, Pass::kRows == 1 ? 4 / kRows : 1>;

  __device__ GridWeights(const Sweep& sweep, const Plan& plan, const Group& group,
                         const WarpShare& share)
      : chunks_(cuda::Uniform(plan.chunks)),
        shared_(plan.weights + cuda::Warp() * plan.shared_chunks * kFragmentsBytes +
                threadIdx.x % cuda::kWarpSize * sizeof(uint4)) {
    // Chunks that only fill a burst are zero.
    const auto load = [&](int chunk, Fragment(&fragments)[kRows]) {
      const auto unit = [&](int after) {
        return chunk < chunks_ ? group.first_unit + share.first_unit + after : sweep.hidden;
      };
      const int offset = ChunkOffset(share.first_chunk + chunk);
      if constexpr (kIsPaired) {
        fragments[0] = LoadFragment<Pass>(sweep, group.layer, unit(0), 0, offset);
        fragments[1] = LoadFragment<Pass>(
            sweep, group.layer, unit(blockIdx.x % 2 ? -plan.units : plan.units), 0, offset);
      } else {
        LoadFragments<Pass>(sweep, group.layer, unit(0), offset, fragments);
      }
    };
#pragma unroll
    for (int chunk = 0; chunk < kInRegisters; ++chunk) load(chunk, registers_[chunk]);
    for (int i = 0; share.has_work && i < plan.shared_chunks; ++i) {
      Fragment fragments[kRows];
      load(kInRegisters + i, fragments);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        shared_.Store(Offset(kInRegisters + i, row, 0), fragments[row].front);
        shared_.Store(Offset(kInRegisters + i, row, 1), fragments[row].back);
      }
    }
  }

  // Adds the product with the message whose first window `reader` holds.
  template <typename Reader>
  __device__ void Multiply(Reader& reader, Sums& sums) const {
    MultiplyWindow<true>(reader, 0, sums);
#pragma unroll 1
    for (int first = Shape::kWindow; first < chunks_; first += Shape::kWindow) {
      reader.MoveWindow();
      MultiplyWindow<false>(reader, first, sums);
    }
  }

 private:
  __device__ static int Offset(int chunk, int row, int half) {
    return (chunk - kInRegisters) * kFragmentsBytes +
           (2 * row + half) * cuda::kWarpSize * sizeof(uint4);
  }

  template <bool kIsFirst, typename Reader>
  __device__ void MultiplyWindow(const Reader& reader, int first, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < Shape::kWindow; ++i) {
      if (i > 0 && i % Shape::kBurst == 0 && first + i >= chunks_) break;
      Fragment fragments[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        fragments[row] = kIsFirst && i < kInRegisters
                             ? registers_[i % kInRegisters][row]
                             : Fragment{shared_.Load<uint4>(Offset(first + i, row, 0)),
                                        shared_.Load<uint4>(Offset(first + i, row, 1))};
      }
      sums.Add(i, fragments, reader.Operand(i));
    }
  }

  Fragment registers_[kInRegisters][kRows];
  int chunks_;
  cuda::SharedPlace shared_;
};

}  // namespace jaxops::recurrence
