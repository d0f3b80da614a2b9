// A warp's share of the recurrent weights: in global memory, and kept on chip.
#pragma once

#include <cstdint>

#include "cuda/pinned.cuh"
#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/math.cuh"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

template <typename Pass>
__device__ int MessageBytes(const Sweep& sweep) {
  return sweep.hidden * sizeof(typename Pass::Message);
}

// The rows of 16 units. They read as zero past the last unit and past their end.
template <typename Pass>
class GlobalWeights {
 public:
  __device__ GlobalWeights(const Sweep& sweep, int layer, int first_unit)
      : row_bytes_(MessageBytes<Pass>(sweep)), units_left_(sweep.hidden - first_unit - Line()) {
    const int64_t unit = static_cast<int64_t>(layer) * sweep.hidden + first_unit + Line();
    rows_ = static_cast<const char*>(sweep.weights) + unit * Pass::kRows * row_bytes_;
  }

  __device__ void Load(int chunk, Fragment (&fragments)[Pass::kRows]) const {
    const int offset = chunk * kChunkBytes + Quarter() * sizeof(uint4);
    const auto load = [&](int unit, int row) {
      if (unit >= units_left_ || offset >= row_bytes_) return uint4{};
      const char* start = rows_ + static_cast<int64_t>(unit * Pass::kRows + row) * row_bytes_;
      return __ldg(reinterpret_cast<const uint4*>(start + offset));
    };
#pragma unroll
    for (int row = 0; row < Pass::kRows; ++row) {
      fragments[row] =
          Fragment::OfRows(Pass::Math::Round(load(0, row)), Pass::Math::Round(load(8, row)));
    }
  }

 private:
  const char* rows_;
  int row_bytes_, units_left_;
};

// A warp's place in the product.
struct WarpShare {
  __device__ explicit WarpShare(const Plan& plan) {
    // The shuffle tells the compiler that the whole warp branches the same way.
    const int warp = __shfl_sync(cuda::kAllLanes, threadIdx.x / cuda::kWarpSize, 0);
    split = warp / (plan.units / kWarpUnits);
    first_unit = warp % (plan.units / kWarpUnits) * kWarpUnits;
    has_work = split < plan.splits;
  }

  int split;
  int first_unit;  // in the block
  bool has_work;
};

// Half of a thread's registers hold weights; fewer without tensor cores, whose sums need more.
template <typename Pass>
constexpr int kRegisterChunks = (Pass::Math::kTensor ? 128 : 96) / (8 * Pass::kRows);

// With one row a unit, a chunk is too little work to pay for a branch.
template <typename Pass>
constexpr int kBurst = Pass::kRows == 1 ? 4 : 1;

// Chunks of a message are read this far ahead of their product.
constexpr int kLookahead = 4;

// The first chunks stay in registers, and the rest in shared memory that only this lane reads.
template <typename Pass>
class ResidentWeights {
  static constexpr int kRows = Pass::kRows, kChunks = kRegisterChunks<Pass>;
  static constexpr int kFragmentsBytes = kRows * kWarpUnits * kChunkBytes;
  using Sums = typename Pass::Math::template Sums<kRows>;

 public:
  __device__ ResidentWeights(const Sweep& sweep, const Plan& plan, const Group& group,
                             const WarpShare& share)
      : chunks_(plan.chunks),
        shared_(plan.weights + threadIdx.x / cuda::kWarpSize * plan.shared_chunks * kFragmentsBytes +
                threadIdx.x % cuda::kWarpSize * sizeof(uint4)) {
    const GlobalWeights<Pass> global(sweep, group.layer, group.first_unit + share.first_unit);
    // Chunks that only fill a burst are read from past the rows' end, as zeros.
    const auto load = [&](int chunk, Fragment(&fragments)[kRows]) {
      global.Load(chunk < chunks_ ? share.split * chunks_ + chunk : plan.splits * chunks_,
                  fragments);
    };
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) load(chunk, registers_[chunk]);
    for (int chunk = 0; share.has_work && chunk < plan.shared_chunks; ++chunk) {
      Fragment fragments[kRows];
      load(kChunks + chunk, fragments);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        shared_.Store(Offset(chunk, row, 0), fragments[row].front);
        shared_.Store(Offset(chunk, row, 1), fragments[row].back);
      }
    }
  }

  // Adds the product with the message that `exchange` has received.
  template <typename Exchange>
  __device__ void Multiply(Exchange& exchange, Sums& sums) const {
    MultiplyWindow(exchange, chunks_,
                   [&](int chunk, uint4 message) { sums.Add(chunk, registers_[chunk], message); });
#pragma unroll 1
    for (int first = kChunks; first < chunks_; first += kChunks) {
      exchange.MoveWindow(first);
      MultiplyWindow(exchange, chunks_ - first, [&](int chunk, uint4 message) {
        Fragment fragments[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const int stored = first - kChunks + chunk;
          fragments[row] = {shared_.Load<uint4>(Offset(stored, row, 0)), shared_.Load<uint4>(Offset(stored, row, 1))};
        }
        sums.Add(chunk, fragments, message);
      });
    }
  }

 private:
  __device__ static int Offset(int chunk, int row, int half) {
    return chunk * kFragmentsBytes + (2 * row + half) * cuda::kWarpSize * sizeof(uint4);
  }

  template <typename Exchange, typename Add>
  __device__ static void MultiplyWindow(Exchange& exchange, int chunks, Add add) {
    constexpr int kStep = kBurst<Pass>;
#pragma unroll
    for (int chunk = 0; chunk < Min(kLookahead, kChunks); ++chunk) exchange.Read(chunk);
#pragma unroll
    for (int first = 0; first < kChunks; first += kStep) {
#pragma unroll
      for (int chunk = first; chunk < first + kStep; ++chunk) {
        if (chunk + kLookahead < kChunks) exchange.Read(chunk + kLookahead);
      }
#pragma unroll
      for (int chunk = first; chunk < first + kStep; ++chunk) add(chunk, exchange.Operand(chunk));
      if (first + kStep >= chunks) break;
    }
  }

  Fragment registers_[kChunks][kRows];
  int chunks_;
  cuda::SharedPlace shared_;
};

// Which chunks of a message a lane reads. It takes them a window at a time: as many as it has
// weights in registers. Chunks that do not exist are not read, and meet weights of zero.
template <typename Pass>
class Window {
 public:
  static constexpr int kChunks = kRegisterChunks<Pass>;

  __device__ Window(const Sweep& sweep, const Plan& plan, const WarpShare& share)
      : offset(share.split * plan.chunks * kChunkBytes + Quarter() * sizeof(uint4)) {
    const int left = CeilDiv(Max(MessageBytes<Pass>(sweep) - offset, 0), kChunkBytes);
    chunks_ = Line() < plan.sequences ? Min(left, plan.chunks) : 0;
    first_present = cuda::Pinned(Present(0));
  }

  // A bit for each chunk that exists, in the window that starts at `first`.
  __device__ uint32_t Present(int first) const {
    return (1u << Min(Max(chunks_ - first, 0), kChunks)) - 1;
  }

  int offset;  // of the lane's first bytes in a message
  uint32_t first_present;

 private:
  int chunks_;
};

}  // namespace jaxops::recurrence
