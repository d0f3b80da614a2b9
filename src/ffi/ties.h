// The FFI handlers of extrema with ties. The other end is jaxops/_src/primitives/rows/ties.py.
#pragma once

#include <vector>

#include "ffi/buffers.h"
#include "ffi/target.h"
#include "rows/ties.h"

namespace jaxops::rows {

struct CountedExtremumAttributes {
  bool is_min;

  void ForEachField(auto visit) { visit("is_min", is_min); }
};

inline Status ToProblem(Buffer x, Buffer sources, Buffer offsets, Buffer order,
                        TiesProblem& problem) {
  JAXOPS_TRY(CheckRank(x, 2));
  const int64_t ids = sources.element_count(), rows = x.dimensions()[0];
  problem = {
      .entries = ids ? ids : rows,
      .width = x.dimensions()[1],
      .source = {.addressing = ids ? Addressing::kIndices : Addressing::kPosition, .rows = rows},
      .target = {.addressing = Addressing::kOffsets,
                 .rows = static_cast<int64_t>(offsets.element_count()) - 1},
      .x = x.untyped_data()};
  if (x.element_count() == 0 || problem.target.rows < 1) return Status::Error("an array is empty");
  if (Max(problem.entries, Max(rows, problem.target.rows)) >= INT32_MAX) {
    return Status::Error("ties need fewer than 2^31 - 1 entries and rows");
  }
  JAXOPS_TRY(ToDType(x, problem.dtype));
  JAXOPS_TRY(ToIndexArray(sources, problem.source.index));
  JAXOPS_TRY(ToIndexArray(offsets, problem.target.index));
  return ToIndexArray(order, problem.order.entries);
}

template <typename Backend>
struct TiesHandlers {
  using Context = typename Backend::Context;

  static Status Extremum(Context context, const CountedExtremumAttributes& attributes, Buffer x,
                         Buffer sources, Buffer offsets, Buffer order, Result out, Result counts,
                         Result workspace) {
    CountedExtremumArgs args = {
        {}, attributes.is_min, out->untyped_data(), DataOrNull<int32_t>(*counts)};
    JAXOPS_TRY(ToProblem(x, sources, offsets, order, args));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }

  static Status Sum(Context context, const NoAttributes&, Buffer x, Buffer sources, Buffer offsets,
                    Buffer order, Buffer y, Buffer values, Buffer are_finite, Result out,
                    Result workspace) {
    TiedSumArgs args = {{},
                        y.untyped_data(),
                        values.untyped_data(),
                        DataOrNull<bool>(are_finite),
                        out->untyped_data()};
    JAXOPS_TRY(ToProblem(x, sources, offsets, order, args));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }
};

template <typename Backend>
std::vector<Target> TiesTargets() {
  using Ties = TiesHandlers<Backend>;
  return {MakeTarget<Backend, Ties::Extremum>("jaxops_ties_extremum"),
          MakeTarget<Backend, Ties::Sum>("jaxops_ties_sum")};
}

}  // namespace jaxops::rows
