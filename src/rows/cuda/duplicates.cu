#include "cuda/launch.cuh"
#include "rows/cuda/grouping.h"

namespace jaxops::rows {
namespace {

using namespace jaxops::cuda;

__global__ void DescribeDuplicates(DuplicatesArgs args, Grouping grouping) {
  const int64_t place = GlobalThread();
  if (place >= args.entries) return;
  const IndexArray rows = grouping.rows;
  const int64_t row = rows[place];
  const bool is_present = InRange(row, args.side.rows);
  const auto entry = [&] { return Order{grouping.payloads}.At(place, args.entries).entry; };
  if (args.is_last) {
    // The output starts out false, which spares a scattered write for each entry that lost.
    if (is_present && (place + 1 == args.entries || rows[place + 1] != row)) {
      args.is_last[entry()] = true;
    }
    return;
  }
  const int64_t first = PartitionPoint(0, place, [&](int64_t p) { return rows[p] < row; });
  const int64_t end =
      PartitionPoint(place, args.entries, [&](int64_t p) { return rows[p] == row; });
  args.counts[entry()] = is_present ? end - first : 0;
}

}  // namespace

Status Run(const DuplicatesArgs& args, Workspace workspace, cudaStream_t stream) {
  Grouping grouping = {args.side.index, args.order.entries};
  if (!args.order.entries) {
    JAXOPS_TRY(GroupByRow({args.entries, args.side, Payload::kEntry}, workspace, stream, grouping));
  }
  if (args.is_last) JAXOPS_TRY(Check(cudaMemsetAsync(args.is_last, 0, args.entries, stream)));
  return Launch(DescribeDuplicates, {CeilDiv(args.entries, kBlockSize)}, stream, args, grouping);
}

}  // namespace jaxops::rows
