#include "scan/cuda/plan.h"

#include <bit>
#include <numeric>

#include "cuda/alignment.h"

namespace jaxops::scan {
namespace {

constexpr int kMultiprocessors = 132, kResidentBlocks = 2 * kMultiprocessors;  // of an H100

int BitsFor(int64_t count) { return std::bit_width<uint64_t>(count - 1); }

// Whether each multiprocessor gets about the same number, and enough to hide their barriers.
bool FillsEvenly(int64_t blocks) {
  return blocks >= 0.88 * Max<int64_t>(RoundUp(blocks, kMultiprocessors), kResidentBlocks);
}

Access ChooseAccess(const Sweep& sweep) {
  const int bytes = NumberBytes(sweep);
  const void* a = sweep.a.is_constant ? nullptr : sweep.a.data;
  if (!cuda::AreAligned({a, sweep.inputs, sweep.outputs, sweep.states, sweep.gradients})) {
    return Access::kElements;
  }
  if (sweep.inner == 1) {
    return sweep.time % PatchSteps(Access::kAlongTime, bytes) ? Access::kAlongRaggedTime
                                                              : Access::kAlongTime;
  }
  const int channels = PatchChannels(Access::kAcrossChannels, bytes);
  return channels > 1 && sweep.a.sizes[0] % channels == 0 ? Access::kAcrossChannels
                                                          : Access::kElements;
}

}  // namespace

int NumberBytes(const Sweep& sweep) { return ByteWidth(sweep.dtype) * (1 + sweep.is_complex); }

Plan ChoosePlan(const Sweep& sweep, int64_t most_chunks) {
  constexpr int kLeastRunBytes = 64, kWarpBits = 5;
  const Access access = ChooseAccess(sweep);
  const int bytes = NumberBytes(sweep), width = PatchChannels(access, bytes);
  const int64_t columns = sweep.channels() / width, steps = PatchSteps(access, bytes);
  // Rows start at multiples of `time`, so at most this far into a patch.
  const int64_t most_lead = IsAlongTime(access) ? steps - std::gcd(sweep.time, steps) : 0;
  const int64_t patches = CeilDiv(most_lead + sweep.time, steps);

  // Neighbouring threads take neighbouring columns: as many as leave blocks for all.
  const int most_lane_bits = Min(BitsFor(sweep.inner / width), kWarpBits);
  const int least_lane_bits = Min(BitsFor(kLeastRunBytes / (width * bytes)), most_lane_bits);
  int lane_bits = most_lane_bits;
  while (lane_bits > least_lane_bits && !FillsEvenly(CeilDiv(columns, 1 << lane_bits))) --lane_bits;
  int slice_bits = Min(BitsFor(patches), kThreadBits - lane_bits);
  // Many narrow rows take a warp each, which saves a barrier.
  while (most_lane_bits < 3 && slice_bits + lane_bits > kWarpBits &&
         columns >> (kThreadBits - slice_bits + 1) >= 3 * kResidentBlocks)
    --slice_bits;
  lane_bits = Min(kThreadBits - slice_bits, most_lane_bits);

  const int64_t groups = CeilDiv(columns, kThreads >> slice_bits),
                tiles = CeilDiv(patches, 1 << slice_bits);
  // Chunks read their inputs twice, and their three more launches take as long as a dozen tiles.
  const bool has_chunks = 5 * groups < kResidentBlocks && tiles > 16;
  const int64_t wanted = has_chunks ? Min(kResidentBlocks / groups, tiles / 2) : 1;
  const int64_t tiles_of_chunk = CeilDiv(tiles, Max<int64_t>(Min(wanted, most_chunks), 1));
  return {.access = access,
          .lane_bits = lane_bits,
          .slice_bits = slice_bits,
          .columns = columns,
          .groups = groups,
          .tiles = tiles,
          .tiles_of_chunk = tiles_of_chunk,
          .chunks = static_cast<int>(CeilDiv(tiles, tiles_of_chunk)),
          // Else a tile's own loads keep the memory busy.
          .prefetches = sweep.a.is_constant || bytes == 2 || access != Access::kAcrossChannels};
}

}  // namespace jaxops::scan
