// Takes one unit of one sequence through time, in a persistent kernel.
#pragma once

#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/pass.cuh"

namespace jaxops::recurrence {

// Steps ahead at which inputs are called into the L2 cache: more than memory's latency.
constexpr int kPrefetchSteps = 8;

// A thread without a cell, or whose sequence has ended, keeps step with its warp and writes
// nothing.
template <typename Pass>
class Runner {
 public:
  using Real = typename Pass::Real;

  // By the whole warp. `sequence` counts from the first of `tile`.
  __device__ Runner(const Sweep& sweep, const Plan& plan, const Group& group, const Pass& pass,
                    int tile, int sequence, int unit)
      : sweep_(sweep),
        group_(group),
        pass_(pass),
        sequence_(tile * plan.sequences + sequence),
        unit_(unit) {
    has_cell_ = sequence < plan.sequences && group.Has(sequence_) && unit < sweep.hidden;
    const Cursor start = has_cell_ ? group.Start(sequence_) : Cursor{};
    remaining_ = start.remaining;
    at_ = group.At(start.row, unit);
    stride_ = cuda::Pinned(group.At(group.Stride(), 0));
    if (has_cell_)
      state_ = Pass::LoadState(sweep, sweep.initial, group.At(group.StateRow(sequence_), unit));
    if (remaining_ > 0) next_ = pass.Load(sweep, at_);
    // Pinning settles them too.
    state_ = cuda::Pinned(state_);
    inputs_ = cuda::Pinned(pass.Prepare(next_, state_));
    if constexpr (Pass::kHasCuts) {
      cuts_ = cuda::Pinned(has_cell_ ? sweep.CutsOf(group.StateRow(sequence_)) : nullptr);
      is_cut_ = cuda::Pinned<int>(active() && IsCut(cuts_, remaining_ - 1));
      LoadCuts(1);
    }
    // This load must be the last, so that it is open when the loop starts, as after every step.
    // Otherwise the assembler waits for it at the top of each step, and not in MoveOn.
    __syncwarp();
    if (remaining_ > 1) next_ = pass.Load(sweep, at_ + stride_);
  }

  __device__ Real h() const { return state_.values[0]; }
  __device__ bool active() const { return remaining_ > 0; }
  __device__ int64_t at() const { return at_; }

  __device__ typename Pass::Outputs Step(const Real* product) {
    typename Pass::State state = state_;
    const auto outputs = pass_.Step(inputs_, product, is_cut_, state);
    if (active()) state_ = state;
    return outputs;
  }

  // Loads the inputs of the step after the next. While the sequence lasts, it also calls
  // `also(later)` with the place whose inputs it prefetches.
  template <typename Also>
  __device__ void MoveOn(Also also) {
    inputs_ = pass_.Prepare(cuda::SettledIf(remaining_ > 1, next_), state_);
    if constexpr (Pass::kHasCuts) {
      is_cut_ = cuda::SettledIf(remaining_ > 1, next_cuts_) >> unsigned(remaining_ - 2) % 32 & 1;
    }
    if (active()) {
      const auto ahead = [&](int steps) { return at_ + Min(steps, remaining_ - 1) * stride_; };
      next_ = pass_.Load(sweep_, ahead(2));
      if constexpr (Pass::kHasCuts) LoadCuts(2);
      pass_.Prefetch(sweep_, ahead(kPrefetchSteps));
      also(ahead(kPrefetchSteps));
    }
    at_ += stride_;
    --remaining_;
  }

  // All of a step's traffic with global memory, behind one branch.
  __device__ void StoreAndMoveOn(const typename Pass::Outputs& outputs) {
    MoveOn([&](int64_t) { StoreWithMessage(pass_, sweep_, at_, outputs); });
  }

  // Writes the final state, and zeros for the steps past the sequence's end.
  __device__ void Finish() const {
    if (!has_cell_) return;
    Pass::StoreState(sweep_, group_.At(group_.StateRow(sequence_), unit_), state_);
#pragma unroll 1
    for (int time = group_.Length(sequence_); time < sweep_.time; ++time) {
      StoreWithMessage(pass_, sweep_, group_.At(group_.Row(sequence_, time), unit_), {});
    }
  }

 private:
  // The word with the flag of the step that is so far ahead.
  __device__ void LoadCuts(int steps) {
    if (cuts_) next_cuts_ = __ldg(cuts_ + Max(remaining_ - 1 - steps, 0) / 32u);
  }

  const Sweep& sweep_;
  const Group& group_;
  const Pass& pass_;
  int sequence_, unit_;
  bool has_cell_;
  int remaining_;
  const uint32_t* cuts_;
  uint32_t next_cuts_ = 0;
  bool is_cut_ = false;
  int64_t at_, stride_;
  typename Pass::State state_ = {};
  typename Pass::Inputs inputs_;
  typename Pass::Loaded next_ = {};
};

}  // namespace jaxops::recurrence
