// The step path: a launch for each step, which reads the weights again and carries the state in
// global memory. It serves every size, and needs no two blocks to be resident at once.
#pragma once

#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/partial_sums.cuh"
#include "recurrence/cuda/pass.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

// As many tiles as a lane has registers for the sums of.
template <typename Pass>
constexpr int kStepTiles = !Pass::Math::kTensor ? 1
                           : Pass::kRows > 4    ? 2
                                                : 4;

// The warps take turns along the sum, for the block's 16 units.
template <typename Pass, typename Partials>
__device__ void MultiplyStep(const Sweep& sweep, const Group& group, int step,
                             const Partials& partials) {
  constexpr int kTiles = kStepTiles<Pass>;
  const char* messages[kTiles];
  bool is_needed = false;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int sequence = tile * kTileSequences + Line();
    const Cursor cursor = group.After(group.Start(sequence), step);
    messages[tile] = group.Received<typename Pass::Message>(sequence, step, cursor);
    is_needed |= messages[tile] != nullptr;
  }

  const int warp = threadIdx.x / cuda::kWarpSize;
  const int bytes = __any_sync(cuda::kAllLanes, is_needed) ? MessageBytes<Pass>(sweep) : 0;
  typename Pass::Math::template Sums<Pass::kRows, 1> sums[kTiles];
  // Several chunks' loads are in flight at once.
  constexpr int kChunks = !Pass::Math::kTensor || Pass::kRows > 4 ? 1 : Pass::kRows == 1 ? 4 : 2;
#pragma unroll 1
  for (int first = warp * kChunks; first * kChunkBytes < bytes; first += kWarps * kChunks) {
    Fragment fragments[kChunks][Pass::kRows];
    uint4 vectors[kChunks][kTiles];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int offset = ChunkOffset(first + chunk);
      LoadFragments<Pass>(sweep, group.layer, group.first_unit, offset, fragments[chunk]);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        vectors[chunk][tile] =
            Pass::LoadOrZero(messages[tile] && offset < bytes, messages[tile] + offset);
      }
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        sums[tile].Add(0, fragments[chunk], Pass::Math::Round(vectors[chunk][tile]));
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    typename Pass::Real values[Pass::kRows][4];
    sums[tile].Finish(values);
    partials.Write(partials.Bytes(tile * kTileSequences), values);
  }
}

template <typename Pass>
__device__ void RunStep(const Sweep& sweep, const Plan& plan, int step) {
  using Real = typename Pass::Real;
  constexpr int kSequences = kStepTiles<Pass> * kTileSequences;
  const Group group(sweep, plan, 0);
  const PartialSums<Real, Pass::kRows, kSequences> partials(
      kWarpUnits, threadIdx.x / cuda::kWarpSize, 0, threadIdx.x % kWarpUnits, 0);
  MultiplyStep<Pass>(sweep, group, step, partials);
  __syncthreads();

  const int unit = group.first_unit + threadIdx.x % kWarpUnits;
  const Pass pass(sweep, plan, {group.layer, unit});
  if (unit >= sweep.hidden) return;
#pragma unroll 1
  for (int sequence = threadIdx.x / kWarpUnits; sequence < kSequences && group.Has(sequence);
       sequence += kThreads / kWarpUnits) {
    const Cursor cursor = group.After(group.Start(sequence), step);
    const int64_t state_at = group.At(group.StateRow(sequence), unit);
    auto state = Pass::LoadState(sweep, step == 0 ? sweep.initial : sweep.final, state_at);
    if (cursor.active()) {
      const int64_t at = group.At(cursor.row, unit);
      Real product[Pass::kRows];
      partials.Read(partials.Bytes(sequence), kWarps, product);
      const int later = cursor.remaining - 1;
      const bool is_cut = IsCut(sweep.CutsOf(group.StateRow(sequence)), later);
      StoreWithMessage(
          pass, sweep, at,
          pass.Step(pass.Prepare(pass.Load(sweep, at), state), product, is_cut, state));
    } else {
      StoreWithMessage(pass, sweep, group.At(group.Row(sequence, step), unit), {});
    }
    Pass::StoreState(sweep, state_at, state);
  }
}

}  // namespace jaxops::recurrence
