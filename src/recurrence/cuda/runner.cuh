// Takes one unit of one sequence through time, in a persistent kernel.
#pragma once

#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/passes.cuh"

namespace jaxops::recurrence {

// Steps ahead at which inputs are called into the L2 cache: more than memory's latency.
constexpr int kPrefetchSteps = 8;

// Writes the final state, and zeros for the steps past the sequence's end.
template <typename Pass>
__device__ void FinishSequence(const Sweep& sweep, const Group& group, int sequence, int unit,
                               State<typename Pass::Real> state) {
  Pass::StoreState(sweep, group.At(group.StateRow(sequence), unit), state);
#pragma unroll 1
  for (int time = group.Length(sequence); time < sweep.time; ++time) {
    Clear<Pass>(sweep, group.At(group.Row(sequence, time), unit));
  }
}

// A thread without a cell, or whose sequence has ended, keeps step with its warp and writes
// nothing.
template <typename Pass>
class Runner {
 public:
  using Real = typename Pass::Real;

  // `sequence` counts from the first of `tile`.
  __device__ Runner(const Sweep& sweep, const Plan& plan, const Group& group, const Pass& pass,
                    int tile, int sequence, int unit)
      : sweep_(sweep),
        group_(group),
        pass_(pass),
        sequence_(tile * plan.sequences + sequence),
        unit_(unit) {
    has_cell_ = tile < plan.tiles && sequence < plan.sequences && group.Has(sequence_) &&
                unit < sweep.hidden;
    const Cursor start = has_cell_ ? group.Start(sequence_) : Cursor{};
    remaining_ = start.remaining;
    at_ = group.At(start.row, unit);
    stride_ = cuda::Pinned(group.At(group.Stride(), 0));
    if (has_cell_) state_ = Pass::LoadState(sweep, group.At(group.StateRow(sequence_), unit));
    if (remaining_ > 0) next_ = Pass::Load(sweep, at_);
    state_ = cuda::SettledIf(has_cell_, state_);
    inputs_ = pass.Prepare(cuda::SettledIf(remaining_ > 0, next_));
    if (remaining_ > 1) next_ = Pass::Load(sweep, at_ + stride_);
  }

  __device__ Real h() const { return state_.h; }

  __device__ typename Pass::Outputs Step(const Real* product) {
    State<Real> state = state_;
    const auto outputs = pass_.Step(inputs_, product, state);
    if (remaining_ > 0) state_ = state;
    return outputs;
  }

  // All of a step's traffic with global memory. Call it once the message is on its way.
  __device__ void Advance(const typename Pass::Outputs& outputs) {
    inputs_ = pass_.Prepare(cuda::SettledIf(remaining_ > 1, next_));
    if (remaining_ > 0) {
      const auto ahead = [&](int steps) { return at_ + Min(steps, remaining_ - 1) * stride_; };
      next_ = Pass::Load(sweep_, ahead(2));
      Pass::Prefetch(sweep_, ahead(kPrefetchSteps));
      *At<typename Pass::Message>(sweep_.messages, at_) = outputs.message;
      Pass::Store(sweep_, at_, outputs);
    }
    at_ += stride_;
    --remaining_;
  }

  __device__ void Finish() const {
    if (has_cell_) FinishSequence<Pass>(sweep_, group_, sequence_, unit_, state_);
  }

 private:
  const Sweep& sweep_;
  const Group& group_;
  const Pass& pass_;
  int sequence_, unit_;
  bool has_cell_;
  int remaining_;
  int64_t at_, stride_;
  State<Real> state_ = {};
  typename Pass::Inputs inputs_;
  typename Pass::Loaded next_ = {};
};

}  // namespace jaxops::recurrence
