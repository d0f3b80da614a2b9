// Which units and sequences a block works on, and where their steps are in memory.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "cuda/thread.cuh"
#include "recurrence/contract.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// A sequence's next step. Every sequence starts at step 0 of the loop, from whichever of its own
// ends the direction and the pass call for, so a group stops with its longest sequence.
struct Cursor {
  int row;        // in the arrays that have a row for each step
  int remaining;  // steps, this one included; not positive once the sequence has ended

  __device__ bool active() const { return remaining > 0; }
};

class Group {
 public:
  __device__ Group(const Sweep& sweep, const Plan& plan, int first_group,
                   unsigned block = blockIdx.x)
      : sweep_(sweep) {
    const int group = first_group + block / plan.blocks;
    first_unit = block % plan.blocks * plan.units;
    layer = group / plan.parts;
    first_sequence_ = group % plan.parts * plan.tiles * plan.sequences;
    is_reversed_ = (layer % sweep.directions == 1) != (sweep.reverse != sweep.backward);
    const int time_stride = (sweep.time_major ? sweep.batch : 1) * sweep.directions;
    stride_ = is_reversed_ ? -time_stride : time_stride;
  }

  int first_unit;  // of this block
  int layer;       // counts models and directions

  // Here and below, `sequence` counts from the group's first.
  __device__ bool Has(int sequence) const { return sequence < sweep_.batch - first_sequence_; }

  __device__ int Length(int sequence) const {
    if (!Has(sequence)) return 0;
    if (!sweep_.lengths) return sweep_.time;
    return Min(Max(sweep_.lengths[Model() * sweep_.batch + first_sequence_ + sequence], 0),
               sweep_.time);
  }

  // Of the loop: the longest sequence's length. The whole warp must call it.
  __device__ int Steps(const Plan& plan) const {
    const int sequence = threadIdx.x % (plan.tiles * plan.sequences);
    return __reduce_max_sync(cuda::kAllLanes, Length(sequence));
  }

  // In rows, from one step to the next.
  __device__ int Stride() const { return stride_; }

  __device__ int StateRow(int sequence) const {
    return layer * sweep_.batch + first_sequence_ + sequence;
  }

  __device__ int Row(int sequence, int time) const {
    const int example = first_sequence_ + sequence;
    const int step = sweep_.time_major ? (Model() * sweep_.time + time) * sweep_.batch + example
                                       : (Model() * sweep_.batch + example) * sweep_.time + time;
    return step * sweep_.directions + layer % sweep_.directions;
  }

  __device__ Cursor Start(int sequence) const {
    const int length = Length(sequence);
    return {length > 0 ? Row(sequence, is_reversed_ ? length - 1 : 0) : 0, length};
  }

  // Past a sequence's end the row is not used, and may wrap.
  __device__ Cursor After(Cursor cursor, int steps = 1) const {
    return {static_cast<int>(cursor.row + static_cast<uint32_t>(steps) * stride_),
            cursor.remaining - steps};
  }

  __device__ int64_t At(int row, int unit) const {
    return static_cast<int64_t>(row) * sweep_.hidden + unit;
  }

  // The message that `sequence` receives at `step`, where `cursor` is. Null if there is none.
  template <typename Message>
  __device__ const char* Received(int sequence, int step, Cursor cursor) const {
    const void* array = step > 0 ? sweep_.messages : sweep_.first_message;
    if (!cursor.active() || !array) return nullptr;
    const int row = step > 0 ? cursor.row - stride_ : StateRow(sequence);
    return static_cast<const char*>(array) + At(row, 0) * sizeof(Message);
  }

 private:
  __device__ int Model() const { return layer / sweep_.directions; }

  const Sweep& sweep_;
  int first_sequence_;
  bool is_reversed_;
  int stride_;
};

}  // namespace jaxops::recurrence
