// The key and the payload that an entry takes into a sort.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sort.h"
#include "rows/cuda/grouping.h"

namespace jaxops::rows {

using namespace jaxops::cuda;

__device__ inline int64_t KeyOf(const Side& target, int64_t id) {
  const int64_t row = target.RowOfId(id);
  return row >= 0 ? row : target.rows;
}

__device__ inline int64_t EntryPayload(const GroupingArgs& args, int64_t entry, int64_t id) {
  return args.payload == Payload::kMarkedEntry && id < 0 ? entry - args.entries : entry;
}

// `source` is called only if the source row is wanted. It goes to `sources`, if there are any.
template <typename Index, typename Source>
__device__ Index PayloadOf(const GroupingArgs& args, int64_t entry, int64_t id, Index* sources,
                           Source source) {
  if (args.payload == Payload::kSourceValue) return static_cast<const int32_t*>(args.x)[entry];
  if (args.payload == Payload::kSourceRow) return source();
  if (sources) sources[entry] = source();
  return EntryPayload(args, entry, id);
}

template <typename Index>
__device__ Index PayloadOf(const GroupingArgs& args, int64_t entry, int64_t id, Index* sources) {
  return PayloadOf(args, entry, id, sources,
                   [&] { return args.source.RowOfEntry(entry, args.entries); });
}

}  // namespace jaxops::rows
