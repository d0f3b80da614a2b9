// Brings entries into the order of their rows, keeping the order of those that share one.
#pragma once

#include "rows/cuda/engine.h"

namespace jaxops::rows {

// What travels with each entry's row through the sort.
enum class Payload {
  kEntry,
  kMarkedEntry,  // as in Order
  kSourceRow,
  kSourceValue,  // the source row itself: four bytes, addressed by position
};

struct GroupingArgs {
  int64_t entries;
  Side target;  // addressed by ids
  Payload payload;
  Side source;
  const void* x;
  bool list_sources;
};

struct Grouping {
  // Sorted. Those without a target or past the last offset come last, as target.rows.
  IndexArray rows;
  IndexArray payloads;  // in the same order
  IndexArray sources;   // if asked for: each entry's source row, in the entries' own order
};

// Rows and payloads are 64 bits wide only if they must be.
bool NeedsWideGrouping(int64_t entries, int64_t target_rows, int64_t source_rows);

Status GroupByRow(const GroupingArgs& args, Workspace& workspace, cudaStream_t stream,
                  Grouping& grouping);

}  // namespace jaxops::rows
