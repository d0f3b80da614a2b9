// Chooses a map's route. Compiled once for each instruction set.
#include "rows/cpu/copy.h"
#include "rows/cpu/narrow.h"
#include "rows/cpu/scatter.h"

namespace jaxops::rows {

using namespace JAXOPS_LEVEL;

template <>
Status RunAt<kLevel>(const MapArgs& args, Workspace workspace, const cpu::Threads& threads) {
  const int64_t size = args.target.rows * args.shape.outer * args.shape.row_size();
  if (size == 0) return Status::Ok();
  const bool overwrites = args.operation == Operation::kOverwrite;
  if (!overwrites && args.operation != Operation::kAddTo) {
    cpu::PrepareToFill(args.out, size * ByteWidth(args.dtype));
  }
  return DispatchDType(args.dtype, [&]<typename T>(T) {
    if (args.target.addressing == Addressing::kPosition || overwrites) {
      Copy<T>(args, threads);
    } else if (args.shape.entries > 0 && IsNarrowSum(args)) {
      if constexpr (!std::is_same_v<T, double>) SumNarrowRows<T>(args, threads);
    } else if (IsScatteredSum(args)) {
      SumScattered(args, threads);
    } else {
      return Reduce<T>(args, workspace, threads);
    }
    return Status::Ok();
  });
}

}  // namespace jaxops::rows
