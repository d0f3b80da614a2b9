// The whole loop over time in one launch, with the weights on chip. The cluster path and the grid
// path differ only in their Exchange, which takes each step's message to all blocks of the group.
#pragma once

#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/partial_sums.cuh"
#include "recurrence/cuda/passes.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

// Steps ahead at which inputs are called into the L2 cache: more than memory's latency.
constexpr int kPrefetchSteps = 4;

// What a thread carries for one tile.
template <typename Real>
struct Track {
  Cursor cell;    // of the sequence whose cell it runs
  Cursor source;  // of the sequence whose messages it multiplies
  State<Real> state;
};

template <typename Pass, typename Exchange>
__device__ void RunPersistent(const Sweep& sweep, const Plan& plan, int first_group) {
  using Real = typename Pass::Real;
  const Group group(sweep, plan, first_group);
  const WarpShare share(plan);
  const ResidentWeights<Pass> weights(sweep, plan, group, share);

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
    return track;
  };
  Track<Real> now = start(0), waiting = start(1);
  const int steps =
      __reduce_max_sync(cuda::kAllLanes, Max(now.source.remaining, waiting.source.remaining));
  const bool alternates = plan.tiles == 2;

  Exchange exchange(sweep, plan, group, share);
  typename Pass::Inputs inputs = {}, next_inputs = {};
  if (now.cell.active()) inputs = Pass::Load(sweep, group.At(now.cell.row, unit));
  if (alternates && share.has_work) exchange.Request(0, 0, now.source);

  // A turn's sums go to the buffer that the turn before did not use, so one barrier a turn is enough.
  int step = 0, tile = 0, buffer = 0;
#pragma unroll 1
  while (step < steps) {
    const int next_tile = alternates ? 1 - tile : 0, next_step = step + (next_tile == 0);
    if (!alternates && share.has_work) exchange.Request(step, 0, now.source);
    if (warp_has_cells) {
      const Cursor next = alternates ? waiting.cell : group.After(now.cell);
      if (next.active()) next_inputs = Pass::Load(sweep, group.At(next.row, unit));
      if (const Cursor later = group.After(now.cell, kPrefetchSteps); later.active()) {
        Pass::Prefetch(sweep, group.At(later.row, unit));
        exchange.Prefetch(group.At(later.row, unit));
      }
    }

    if (share.has_work) {
      typename Pass::Math::template Sums<Pass::kRows> sums;
      exchange.Receive(step, tile);
      weights.Multiply(exchange, sums);
      if (alternates) exchange.Request(next_step, next_tile, waiting.source);
      partials.Write(buffer, sums);
    }
    __syncthreads();

    if (warp_has_cells) {
      Real product[Pass::kRows];
      partials.Read(buffer, plan.splits, product);
      State<Real> state = now.state;
      const auto outputs = pass.Step(inputs, product, state);
      const int64_t at = group.At(now.cell.row, unit);
      exchange.Send(step, tile, step + 1 == steps, outputs.message, now.cell.active(), at);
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
    if (!has_cell || !group.Has(own)) break;
    Pass::StoreState(sweep, group.At(group.StateRow(own), unit), now.state);
    now = waiting;
#pragma unroll 1
    for (int time = group.Length(own); time < sweep.time; ++time) {
      Clear<Pass>(sweep, group.At(group.Row(own, time), unit));
    }
  }
}

}  // namespace jaxops::recurrence
