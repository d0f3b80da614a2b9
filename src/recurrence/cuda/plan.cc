#include "recurrence/cuda/plan.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/status.h"
#include "cuda/room.h"

namespace jaxops::recurrence {
namespace {

int64_t Waves(const Plan& plan) { return CeilDiv(plan.groups, plan.resident_groups); }

void Partition(const Sweep& sweep, Plan& plan) {
  plan.parts = CeilDiv(sweep.batch, plan.tiles * plan.sequences);
  plan.groups = int64_t{sweep.models} * sweep.directions * plan.parts;
}

// Adds `plan` with the smallest tiles that take no more waves than the largest do.
void AddWithTiles(const Sweep& sweep, Plan plan, std::vector<Plan>& plans) {
  if (plan.resident_groups == 0) return;
  plan.sequences = Min(kTileSequences, kThreads / plan.units);
  Partition(sweep, plan);
  for (Plan smaller = plan; --smaller.sequences > 0; plan = smaller) {
    Partition(sweep, smaller);
    if (Waves(smaller) > Waves(plan)) break;
  }
  plans.push_back(plan);
}

void AddClusterPlans(const Sweep& sweep, const Kernels& kernels, const Capacity& capacity,
                     std::vector<Plan>& plans) {
  const int64_t state_bytes = int64_t{sweep.hidden} * ByteWidth(sweep.dtype);
  for (const ClusterKind kind : {kSmall, kSharing, kLarge}) {
    if (state_bytes > StateBytes(kind) || (kind == kLarge && state_bytes <= StateBytes(kSmall)))
      continue;
    for (const int units : {kMaxClusterUnits / 2, kMaxClusterUnits}) {
      Plan plan = {.path = Path::kCluster,
                   .kernel = kernels.cluster[kind],
                   .kind = kind,
                   .units = units,
                   .blocks = static_cast<int>(CeilDiv(sweep.hidden, units)),
                   .shared_bytes = ClusterSharedBytes(kernels, capacity, kind)};
      if (plan.blocks > kMaxClusterBlocks) continue;
      plan.resident_groups = capacity.clusters[kind][ClusterBlocks(plan)];
      for (plan.tiles = 1; plan.tiles <= Tiles(kind); ++plan.tiles)
        AddWithTiles(sweep, plan, plans);
    }
  }
}

int SumsBytes(const Kernels& kernels, const Plan& plan) {
  return plan.splits * kTileSequences * SumsPitch(plan.units, kernels.rows) * kernels.sum_bytes;
}

void AddGridPlans(const Sweep& sweep, const Kernels& kernels, const Capacity& capacity,
                  bool is_paired, std::vector<Plan>& plans) {
  const GridKernelShape& shape = kernels.grid[is_paired];
  const int together = is_paired ? 2 : 1;
  const int64_t all_chunks = CeilDiv(int64_t{sweep.hidden} * kernels.message_bytes, kChunkBytes);
  for (int splits = 1; splits <= kWarps; splits *= 2) {
    for (int warps = splits; warps <= kWarps; warps += splits) {
      Plan plan = {.path = Path::kGrid,
                   .kernel = shape.kernel,
                   .is_paired = is_paired,
                   .units = warps / splits * kWarpUnits};
      plan.blocks = RoundUp(CeilDiv(sweep.hidden, plan.units), together);
      plan.resident_groups = capacity.cooperative_blocks[is_paired] / plan.blocks;
      if (plan.resident_groups == 0) continue;
      plan.roomy_groups = cuda::LeavingRoom(capacity.cooperative_blocks[is_paired]) / plan.blocks;
      plan.splits = splits;
      plan.chunks = CeilDiv(all_chunks, splits * together);
      plan.shared_chunks = RoundUp(Max(plan.chunks - shape.register_chunks, 0), shape.burst);
      plan.other_sums = SumsBytes(kernels, plan);
      plan.outbox = 2 * plan.other_sums;
      plan.inbox = plan.outbox + kThreads * kernels.message_bytes;
      plan.weights = plan.inbox + (is_paired ? kInboxBytes : 0);
      plan.shared_bytes =
          plan.weights + warps * plan.shared_chunks * shape.rows * kWarpUnits * kChunkBytes;
      if (plan.shared_bytes > capacity.shared_bytes) continue;
      for (plan.tiles = 1; plan.tiles <= kMaxTiles; ++plan.tiles) AddWithTiles(sweep, plan, plans);
    }
  }
}

Plan StepPlan(const Sweep& sweep, const Kernels& kernels) {
  Plan plan = {.path = Path::kStep,
               .kernel = kernels.step,
               .units = kWarpUnits,
               .blocks = static_cast<int>(CeilDiv(sweep.hidden, kWarpUnits)),
               .splits = kWarps,
               .tiles = kernels.step_tiles,
               .sequences = kTileSequences};
  Partition(sweep, plan);
  plan.resident_groups = plan.groups;
  plan.shared_bytes = plan.tiles * SumsBytes(kernels, plan);
  return plan;
}

// The estimates are in nanoseconds, for one step of all sequences. They are least-squares fits to
// an H100, over all cells and hidden sizes of 32 to 2,048; only their order matters.

double EstimateCluster(const Sweep& sweep, const Kernels& kernels, const Plan& plan) {
  const int element_bytes = ByteWidth(sweep.dtype);
  // The forward pass pads the gates to pairs, and both pad h to what the kernel can hold.
  const int rows =
      sweep.backward ? kernels.message_bytes / element_bytes : (kernels.rows + 1) / 2 * 2;
  const double fragments = plan.units / kWarpUnits * rows * StateBytes(plan.kind) / kChunkBytes;
  const double received_kib =
      sweep.hidden * plan.sequences * (sweep.backward ? 4 : element_bytes) / 1024.0;
  const double turn = 235 + (kernels.tensor ? 2.2 : 20) * fragments + 41 * received_kib;
  const double two_tiles = element_bytes == 2 ? 1.5 : 1.8;
  return Waves(plan) * turn * (plan.tiles == 2 ? two_tiles : plan.kind == kSharing ? 1.25 : 1);
}

double EstimateGrid(const Sweep& sweep, const Kernels& kernels, const Plan& plan) {
  const int slabs = plan.units / kWarpUnits, warps = slabs * plan.splits;
  const int rows = kernels.grid[plan.is_paired].rows;
  // The busiest of the four schedulers sets the pace.
  const double fragments = CeilDiv(warps, 4) * 4 * plan.chunks * rows;
  const double shared_fragments = warps * plan.shared_chunks * rows;
  const double message_kib =
      plan.sequences * sweep.hidden * (kernels.message_bytes / 1024.0) / (plan.is_paired ? 2 : 1);
  const double turn = (plan.is_paired ? 470 : 270) + (kernels.tensor ? 1 : 14.5) * fragments +
                      4.5 * shared_fragments + 10 * slabs * message_kib;
  const double wait = 700 + 7 * message_kib;
  return Waves(plan) * (wait + plan.tiles * turn);
}

// The step path is the last resort, and a group that needs the whole GPU the one before it.
std::pair<int, double> Rank(const Sweep& sweep, const Kernels& kernels, const Plan& plan) {
  if (plan.path == Path::kStep) return {2, 0};
  if (plan.path == Path::kCluster) return {0, EstimateCluster(sweep, kernels, plan)};
  return {plan.roomy_groups == 0, EstimateGrid(sweep, kernels, plan)};
}

}  // namespace

Status ChoosePlan(const Sweep& sweep, const Kernels& kernels, const Capacity& capacity,
                  Plan& plan) {
  std::vector<Plan> plans;
  AddClusterPlans(sweep, kernels, capacity, plans);
  for (bool is_paired : {false, true}) AddGridPlans(sweep, kernels, capacity, is_paired, plans);
  plans.push_back(StepPlan(sweep, kernels));
  if (sweep.path != Path::kAuto) {
    std::erase_if(plans, [&](const Plan& other) { return other.path != sweep.path; });
  }
  if (plans.empty()) return Status::Error("the forced path cannot run this layer on this GPU");
  plan = *std::ranges::min_element(plans, {},
                                   [&](const Plan& other) { return Rank(sweep, kernels, other); });
  return Status::Ok();
}

}  // namespace jaxops::recurrence
