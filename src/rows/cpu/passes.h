// Work in which a task owns whole targets.
#pragma once

#include "rows/cpu/slices.h"

namespace jaxops::rows::JAXOPS_LEVEL {

// Each task makes a Pass(args, grouping), and calls its Run(row, begin, end) for each of its
// targets, the empty ones too. An entry reads `row_size` elements.
template <template <typename> typename Pass, typename Args>
Status PassOverTargets(const Args& args, int64_t row_size, Workspace workspace,
                       const cpu::Threads& threads) {
  Grouping grouping;
  JAXOPS_TRY(GroupByTarget(args.entries, args.source, args.target, args.order, workspace, threads,
                           grouping));
  const int64_t size = CeilDiv(cpu::kTaskBytes, row_size * ByteWidth(args.dtype) + 32);
  return DispatchFloat(args.dtype, [&]<typename T>(T) {
    threads.ForEach(CeilDiv(args.entries + grouping.rows, size), [&](int64_t task) {
      Pass<T> pass(args, grouping);
      ForEachRun(grouping, grouping.RowAtStep(task * size, true),
                 grouping.RowAtStep((task + 1) * size, true), true,
                 [&](int64_t row, int64_t begin, int64_t end) { pass.Run(row, begin, end); });
    });
    return Status::Ok();
  });
}

}  // namespace jaxops::rows::JAXOPS_LEVEL
