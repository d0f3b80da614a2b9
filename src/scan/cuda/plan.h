// How a sweep is laid out on the GPU.
//
// A thread holds a patch: a few steps of a column of channels. A block's tile is some columns, each
// cut into slices of one patch. A group of columns goes through its tiles in order, or if there are
// too few groups to fill the GPU, in chunks that run side by side.
#pragma once

#include <cuda_runtime.h>

#include "core/status.h"
#include "scan/contract.h"

namespace jaxops::scan {

constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;

// Along what a patch is read as vectors. A ragged row is no whole number of patches. Its patches
// are aligned in memory all the same, so its first and its last may have only some of their steps.
enum class Access { kAcrossChannels, kAlongTime, kAlongRaggedTime, kElements };

JAXOPS_HOST_DEVICE constexpr bool IsAlongTime(Access access) {
  return access == Access::kAlongTime || access == Access::kAlongRaggedTime;
}

JAXOPS_HOST_DEVICE constexpr int PatchChannels(Access access, int number_bytes) {
  return access == Access::kAcrossChannels ? Min(16 / number_bytes, 4) : 1;
}

JAXOPS_HOST_DEVICE constexpr int PatchSteps(Access access, int number_bytes) {
  if (IsAlongTime(access)) return Max(32 / number_bytes, 2);
  if (access == Access::kElements) return number_bytes < 16 ? 8 : 4;
  return number_bytes == 2 ? 8 : 4;
}

enum class Phase {
  kWhole,
  // With chunks, in this order. A scan of the summaries comes between the first two.
  kSummarize,
  kRunChunks,
  kFinish  // adds up the chunks' sums, or does all again as kWhole if one of them is in doubt
};

// Each is [chunks, channels], and wide.
struct ChunkArrays {
  void *factors, *offsets;  // a chunk turns a state into factor * state + offset
  void* ends;               // the states that this predicts
  void* sums;               // of the gradients
  uint8_t* doubts;          // whether a chunk's steps led somewhere else; one for each column
};

struct Plan {
  Access access;
  // A thread's number has, from its low end: bits of its column, its slice, and more of its column.
  int lane_bits, slice_bits;
  int64_t columns, groups;
  int64_t tiles, tiles_of_chunk;
  int chunks;
  bool prefetches;  // the next tile
  Phase phase;
  ChunkArrays of_chunks;
};

int NumberBytes(const Sweep& sweep);

// It depends on shapes and alignment alone.
Plan ChoosePlan(const Sweep& sweep, int64_t most_chunks);

Status Launch(const Sweep& sweep, const Plan& plan, cudaStream_t stream);

}  // namespace jaxops::scan
