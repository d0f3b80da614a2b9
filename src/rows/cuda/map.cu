// Chooses a map's route: a copy, a reduction, or a sort and then a reduction.
#include "cuda/dispatch.cuh"
#include "cuda/numeric.cuh"
#include "rows/cuda/grouping.h"
#include "rows/cuda/kernels.h"
#include "rows/cuda/walk_plan.h"

namespace jaxops::rows {
namespace {

void AddressByRows(Side& side, Addressing addressing, IndexArray rows) {
  side.addressing = addressing;
  side.index = rows;
  side.skips = true;
  side.skip = kSkipped;
  side.wrap = false;
}

// The more that travels through the sort, the less is left to look up at random afterwards.
Payload ChoosePayload(const MapArgs& args) {
  if (args.weights || args.source.winners || args.target.winners || args.out_winners) {
    return Payload::kEntry;
  }
  const bool row_fits = args.shape.outer == 1 &&
                        args.shape.row_size() * ByteWidth(args.dtype) == 4 &&
                        reinterpret_cast<uintptr_t>(args.x) % 4 == 0 &&
                        !NeedsWideGrouping(args.shape.entries, args.target.rows, args.source.rows);
  return row_fits && args.source.addressing == Addressing::kPosition && !args.source.divisors
             ? Payload::kSourceValue
             : Payload::kSourceRow;
}

// Rewrites `args` as the same map with sorted targets.
Status SortByTarget(MapArgs& args, Workspace& workspace, cudaStream_t stream) {
  const Payload payload = ChoosePayload(args);
  const bool list_sources =
      payload == Payload::kEntry && args.source.addressing == Addressing::kOffsets;
  Grouping grouping;
  JAXOPS_TRY(
      GroupByRow({args.shape.entries, args.target, payload, args.source, args.x, list_sources},
                 workspace, stream, grouping));
  AddressByRows(args.target, Addressing::kSortedIndices, grouping.rows);
  switch (payload) {
    case Payload::kEntry:
    case Payload::kMarkedEntry:
      args.order = {grouping.payloads};
      if (list_sources) AddressByRows(args.source, Addressing::kIndices, grouping.sources);
      break;
    case Payload::kSourceRow:
      AddressByRows(args.source, Addressing::kIndices, grouping.payloads);
      break;
    case Payload::kSourceValue:
      args.x = grouping.payloads.data;
      break;
  }
  return Status::Ok();
}

}  // namespace

Status Run(const MapArgs& args, Workspace workspace, cudaStream_t stream) {
  if (args.target.rows * args.shape.outer * args.shape.row_size() == 0) return Status::Ok();
  if (args.source.rows == 0) return Status::Error("the source has no rows");
  const Addressing target = args.target.addressing;
  const bool is_plain_repeat =
      target == Addressing::kPosition && !args.weights && !args.source.divisors;
  if (args.source.addressing == Addressing::kOffsets && target != Addressing::kIndices &&
      !is_plain_repeat) {
    return Status::Error(
        "sources by offsets need targets by unsorted ids, or by position and unscaled");
  }
  if (target == Addressing::kPosition || args.operation == Operation::kOverwrite) {
    return cuda::DispatchDType(args.dtype,
                               [&]<typename T>(T) { return Copy<T>(args, workspace, stream); });
  }
  if (IsBetterByRows(args)) {
    return cuda::DispatchDType(
        args.dtype, [&]<typename T>(T) { return ReduceByRows<T>(args, workspace, stream); });
  }
  if (args.weights && args.weight_dtype != WideDType(args.dtype)) {
    return Status::Error("weights of another type need fewer than 2^31 - 1 entries and rows");
  }
  MapArgs sorted = args;
  if (target == Addressing::kIndices || args.target.wrap) {
    JAXOPS_TRY(SortByTarget(sorted, workspace, stream));
  }
  return cuda::DispatchDType(args.dtype,
                             [&]<typename T>(T) { return Reduce<T>(sorted, workspace, stream); });
}

}  // namespace jaxops::rows
