#include "recurrence/cuda/user_kernels.h"

#include <algorithm>
#include <utility>

#include "recurrence/cuda/kernels.h"

namespace jaxops::recurrence {
namespace {

// The name of the cell's struct as UserPass takes it.
std::string CellType(const UserSource& cell, const Sweep& sweep, const std::string& math) {
  if (cell.format == SourceFormat::kStreams) return "UserCell";
  const std::string migration = sweep.backward ? "Format2Backward" : "Format2Forward";
  return migration + "<UserCell, " + math + "::Element>";
}

std::string Program(const UserSource& cell, const Sweep& sweep, const Plan& plan, const char* math,
                    bool is_aligned) {
  const auto number = [](auto value) { return std::to_string(static_cast<int>(value)); };
  const std::string pass = "UserPass<" + CellType(cell, sweep, math) + ", " + math + ", " +
                           number(is_aligned) + ", " + number(sweep.cuts != nullptr) + ", Path(" +
                           number(plan.path) + ")>";
  const std::string layout = "Path(" + number(plan.path) + "), ClusterKind(" + number(plan.kind) +
                             "), " + number(plan.is_paired) + ", " + number(plan.tiles);
  const std::string bounds =
      "__launch_bounds__(kThreads, " + number(plan.kind == kSharing ? 2 : 1) + ")";
  return "#include \"recurrence/cuda/format2_cells.cuh\"\n"
         "#include \"recurrence/cuda/loops.cuh\"\n"
         "#include \"recurrence/cuda/user_pass.cuh\"\n"
         "namespace jaxops::recurrence {\n" +
         std::string(cell.text, cell.size) + "\nextern \"C\" __global__ void " + bounds +
         " jaxops_main(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan, int "
         "n) {\n"
         "  RunLoop<" +
         pass + ", " + layout + ">(sweep, plan, n);\n}\n}\n";
}

// A cluster exchanges sums twice as fast as the grid does, and the step path not at all.
Status ChoosePlanWithSums(Sweep sweep, const Kernels& sizes, const Capacity& capacity,
                          bool is_aligned, Plan& plan) {
  if (sweep.path == Path::kStep) return Status::Error("a sum over units needs a persistent path");
  if (sweep.path != Path::kGrid) {
    const bool is_forced = std::exchange(sweep.path, Path::kCluster) == Path::kCluster;
    const Status status = ChoosePlan(sweep, sizes, capacity, plan);
    if (status.ok() || is_forced) return status;
  }
  if (!is_aligned) return Status::Error("a sum over more units than a cluster's needs alignment");
  sweep.path = Path::kGrid;
  return ChoosePlan(sweep, sizes, capacity, plan);
}

}  // namespace

Status PlanUserCell(const UserSource& cell, Sweep sweep, Capacity capacity, bool is_aligned,
                    Kernels& sizes, Plan& plan, std::string& program) {
  if (!InRange(cell.gates - 1, kMaxGates)) return Status::Error("the cell has too many gates");
  const char* math;
  JAXOPS_TRY(DispatchPrecision(sweep, [&](auto all, const char* name) {
    sizes = all.Sizes(cell.gates, sweep.backward), math = name;
  }));
  // The weights of more gates would not fit in the registers.
  if (cell.gates > 4) {
    for (ClusterKind kind : {kSharing, kLarge}) std::ranges::fill(capacity.clusters[kind], 0);
  }
  if (cell.gates == 1) capacity.cooperative_blocks[1] = 0;
  if (cell.has_sums) {
    for (int& bytes : sizes.cluster_shared_bytes) bytes += kUnitSumsBytes;
    JAXOPS_TRY(ChoosePlanWithSums(sweep, sizes, capacity, is_aligned, plan));
  } else {
    if (!is_aligned) sweep.path = Path::kStep;
    JAXOPS_TRY(ChoosePlan(sweep, sizes, capacity, plan));
  }
  program = Program(cell, sweep, plan, math, is_aligned);
  return Status::Ok();
}

}  // namespace jaxops::recurrence
