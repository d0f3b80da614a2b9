#include "scan/cuda/engine.h"

#include "scan/cuda/plan.h"

namespace jaxops::scan {
namespace {

// The states after the chunks are themselves a scan, of the chunks' summaries.
Sweep OverChunks(const Sweep& sweep, const Plan& plan) {
  const int64_t channels = sweep.channels();
  return {.dtype = WideDType(sweep.dtype),
          .is_complex = sweep.is_complex,
          .outer = 1,
          .time = plan.chunks,
          .inner = channels,
          .a = {.data = plan.of_chunks.factors,
                .time_stride = channels,
                .rank = 1,
                .sizes = {channels},
                .strides = {1}},
          .inputs = plan.of_chunks.offsets,
          .outputs = plan.of_chunks.ends,
          .start = sweep.start};
}

}  // namespace

Status Run(const Sweep& sweep, Workspace workspace, cudaStream_t stream) {
  constexpr int kArrays = 5;
  const int64_t row_bytes = sweep.channels() * Max(NumberBytes(sweep), 4);
  Plan plan =
      ChoosePlan(sweep, (workspace.bytes_left() / kArrays - Workspace::kAlignment) / row_bytes);
  if (plan.chunks == 1) return Launch(sweep, plan, stream);

  uint8_t* arrays[kArrays];
  for (uint8_t*& array : arrays) JAXOPS_TRY(workspace.Take(plan.chunks * row_bytes, array));
  plan.of_chunks = {arrays[0], arrays[1], arrays[2], arrays[3], arrays[4]};
  const auto launch = [&](Phase phase) { return plan.phase = phase, Launch(sweep, plan, stream); };
  JAXOPS_TRY(launch(Phase::kSummarize));
  JAXOPS_TRY(Run(OverChunks(sweep, plan), Workspace(nullptr, 0), stream));
  JAXOPS_TRY(launch(Phase::kRunChunks));
  return launch(Phase::kFinish);
}

}  // namespace jaxops::scan
