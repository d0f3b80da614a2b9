// Runs of steps as affine maps, and their composition across a tile.
//
// A composed map only predicts a state: its factor may overflow or vanish, and its terms may
// cancel, where the steps' own would not. So the steps are then taken, and must agree with it.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"
#include "scan/cuda/plan.h"
#include "scan/numbers.h"

namespace jaxops::scan {

using cuda::Each;

// A number for each channel of a column.
template <typename Number, int kChannels>
struct alignas(sizeof(Number) * kChannels) Column {
  Number of[kChannels];

  template <typename Function>
  __device__ static Column From(Function function) {
    Column column;
    Each<kChannels>([&](int i) { column.of[i] = function(i); });
    return column;
  }
  __device__ static Column Ones() {
    return From([](int) { return Number{1}; });
  }
  __device__ friend Column operator+(const Column& x, const Column& y) {
    return From([&](int i) { return x.of[i] + y.of[i]; });
  }
  __device__ friend Column operator*(const Column& x, const Column& y) {
    return From([&](int i) { return x.of[i] * y.of[i]; });
  }
  __device__ friend Column Kept(const Column& a, const Column& value) {
    return From([&](int i) { return scan::Kept(a.of[i], value.of[i]); });
  }
};

template <typename Values>
struct Affine {
  Values factor, offset;

  __device__ Values After(const Values& state) const { return factor * state + offset; }
  __device__ Affine After(const Affine& earlier) const {
    return {factor * earlier.factor, After(earlier.offset)};
  }
};

template <typename Real>
__device__ Real SizeOf(Real x) {
  return fabs(x);
}

template <typename Real>
__device__ Real SizeOf(Complex<Real> x) {
  return fabs(x.re) + fabs(x.im);
}

// `size` is that of the latest terms. The tolerance leaves room for the rounding of earlier ones.
template <typename Real>
__device__ bool Agree(Real x, Real y, Real size) {
  using Limits = ::cuda::std::numeric_limits<Real>;
  return fabs(x - y) < 512 * Limits::epsilon() * size + Limits::min() || x == y ||
         (x != x && y != y);
}

template <typename Real>
__device__ bool Agree(Complex<Real> x, Complex<Real> y, Real size) {
  return Agree(x.re, y.re, size) && Agree(x.im, y.im, size);
}

// A thread's place among the slices of its column. The whole block must call each function.
template <typename Values>
class Slices {
 public:
  struct Shared {
    Affine<Values> of_warps[kThreads];
    Values handed[2][kThreads];
  };

  __device__ Slices(const Plan& plan, Shared& shared)
      : shared_(shared),
        lanes_(1 << plan.lane_bits),
        count_(1 << plan.slice_bits),
        in_warp_(Min(count_, cuda::kWarpSize >> plan.lane_bits)),
        index_(threadIdx.x >> plan.lane_bits & (count_ - 1)),
        column_((threadIdx.x >> plan.lane_bits >> plan.slice_bits << plan.lane_bits) +
                (threadIdx.x & (lanes_ - 1))) {}

  __device__ int count() const { return count_; }
  __device__ int index() const { return index_; }
  __device__ int column() const { return column_; }  // in the block
  __device__ bool is_last() const { return index_ == count_ - 1; }

  // What `start`, a state or a map, is before and after this slice, given each slice's `map`. A
  // barrier must come between two calls.
  template <typename Value>
  struct Around {
    Value before, after;
  };

  template <typename Value>
  __device__ Around<Value> Carry(Value start, Affine<Values> map) const {
    const int place = index_ & (in_warp_ - 1);
#pragma unroll 1
    for (int distance = 1; distance < in_warp_; distance *= 2) {
      const auto earlier = cuda::Shuffle(map, threadIdx.x - distance * lanes_);
      if (place >= distance) map = map.After(earlier);
    }
    if (in_warp_ < count_) {
      const int slot = threadIdx.x / cuda::kWarpSize * lanes_ + (threadIdx.x & (lanes_ - 1));
      if (place == in_warp_ - 1) shared_.of_warps[slot] = map;
      __syncthreads();
      const int earlier_warps = index_ * lanes_ / cuda::kWarpSize;
#pragma unroll 2
      for (int back = earlier_warps; back > 0; --back) {
        start = shared_.of_warps[slot - back * lanes_].After(start);
      }
    }
    const Value after = map.After(start), before = cuda::Shuffle(after, threadIdx.x - lanes_);
    return {place == 0 ? start : before, after};
  }

  // Gives all slices the `state` of slice `from`. Returns whether any thread's `flag` is set.
  __device__ bool HandOn(int from, Values& state, bool flag = false) {
    Values& handed = shared_.handed[turn_ ^= 1][column_];
    if (index_ == from) handed = state;
    flag = __syncthreads_or(flag);
    state = handed;
    return flag;
  }

 private:
  Shared& shared_;
  const int lanes_, count_, in_warp_, index_, column_;
  int turn_ = 0;
};

}  // namespace jaxops::scan
