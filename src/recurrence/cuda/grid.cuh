// The grid path: the whole loop over time in one cooperative launch, with the weights on chip.
//
// In a turn, which is one step of one tile, the warps multiply their splits of the message, and
// then each thread adds up the splits and runs the cell of one unit of one sequence.
#pragma once

#include "recurrence/cuda/grid_messages.cuh"
#include "recurrence/cuda/grid_weights.cuh"
#include "recurrence/cuda/partial_sums.cuh"
#include "recurrence/cuda/runner.cuh"

namespace jaxops::recurrence {

// What a thread carries for one tile.
template <typename Real>
struct Track {
  Cursor cell;    // of the sequence whose cell it runs
  Cursor source;  // of the sequence whose messages it multiplies
  State<Real> state;
};

template <typename Pass>
__device__ void RunGrid(const Sweep& sweep, const Plan& plan, int first_group) {
  using Real = typename Pass::Real;
  using Message = typename Pass::Message;
  const Group group(sweep, plan, first_group);
  const WarpShare share(plan);
  const GridWeights<Pass> weights(sweep, plan, group, share);

  // Threads without a cell follow their warp on a neighbour's, and write nothing.
  const int own_unit = threadIdx.x % plan.units, own_sequence = threadIdx.x / plan.units;
  const bool has_cell = own_sequence < plan.sequences && group.first_unit + own_unit < sweep.hidden;
  const bool warp_has_cells = __any_sync(cuda::kAllLanes, has_cell);
  const int unit = Min(group.first_unit + own_unit, sweep.hidden - 1);
  const int sequence = Min(own_sequence, plan.sequences - 1);
  const Pass pass(sweep, group.At(group.layer, unit));
  const PartialSums<Real, Pass::kRows> partials(plan.units, share.split, share.first_unit, own_unit,
                                                sequence);

  const auto start = [&](int tile) {
    Track<Real> track = {};
    if (tile >= plan.tiles) return track;
    const int first = tile * plan.sequences;
    if (Line() < plan.sequences) track.source = group.Start(first + Line());
    if (has_cell && group.Has(first + sequence)) {
      track.cell = group.Start(first + sequence);
      track.state = Pass::LoadState(sweep, group.At(group.StateRow(first + sequence), unit));
    }
    track.state = cuda::SettledIf(has_cell, track.state);
    return track;
  };
  Track<Real> now = start(0), waiting = start(1);
  const int steps = group.Steps(plan), splits = cuda::Uniform(plan.splits);
  const bool alternates = cuda::Uniform(plan.tiles) == 2;

  const MessageWriter<Message> writer(plan);
  MessageReader<Pass> reader(sweep, plan, share);
  const auto request = [&](int step, int tile, Cursor source) {
    reader.Request(group.Received<Message>(tile * plan.sequences + Line(), step, source),
                   step == 0);
  };
  typename Pass::Loaded inputs = {}, next_inputs = {};
  const auto load_ahead = [&](Cursor next) {
    if (next.active()) next_inputs = Pass::Load(sweep, group.At(next.row, unit));
    if (const Cursor later = group.After(now.cell, kPrefetchSteps); later.active()) {
      Pass::Prefetch(sweep, group.At(later.row, unit));
      // The fill may have left the cache, and a poll must not wait for memory.
      cuda::Prefetch(At<Message>(sweep.messages, group.At(later.row, unit)));
    }
  };
  if (now.cell.active()) inputs = Pass::Load(sweep, group.At(now.cell.row, unit));
  inputs = cuda::SettledIf(now.cell.active(), inputs);
  if (alternates && share.has_work) request(0, 0, now.source);

  // A turn's sums go to the buffer that the turn before did not use, so one barrier a turn is
  // enough.
  int step = 0, tile = 0, buffer = 0;
#pragma unroll 1
  while (step < steps) {
    const int next_tile = alternates ? 1 - tile : 0, next_step = step + (next_tile == 0);
    // With one tile the message is still on its way, so other work comes before the first poll.
    // With two it has come, and other loads would only hold it up.
    if (!alternates) {
      load_ahead(group.After(now.cell));
      if (share.has_work) request(step, 0, now.source);
    }
    if (share.has_work) {
      typename GridWeights<Pass>::Sums sums;
      reader.Await();
      weights.Multiply(reader, sums);
      if (alternates) request(next_step, next_tile, waiting.source);
      partials.Write(buffer, sums);
    }
    if (alternates) load_ahead(waiting.cell);
    __syncthreads();

    if (warp_has_cells) {
      Real product[Pass::kRows];
      partials.Read(buffer, splits, product);
      State<Real> state = now.state;
      const auto outputs = pass.Step(pass.Prepare(inputs), product, state);
      const int64_t at = group.At(now.cell.row, unit);
      writer.Write(outputs.message, now.cell.active(), At<Message>(sweep.messages, at));
      if (now.cell.active()) {
        now.state = state;
        Pass::Store(sweep, at, outputs);
      }
      inputs = next_inputs;
    }

    const Track<Real> advanced = {group.After(now.cell), group.After(now.source), now.state};
    now = alternates ? waiting : advanced;
    waiting = advanced;
    step = next_step, tile = next_tile, buffer ^= plan.other_sums;
  }

#pragma unroll 1
  for (int own = sequence; own < plan.tiles * plan.sequences; own += plan.sequences) {
    if (has_cell && group.Has(own)) FinishSequence<Pass>(sweep, group, own, unit, now.state);
    now = waiting;
  }
}

}  // namespace jaxops::recurrence
