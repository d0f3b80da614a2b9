#include "recurrence/cuda/plan.h"

#include <algorithm>

#include "recurrence/cuda/capacity.h"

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
    if (state_bytes > StateBytes(kind) || (kind == kLarge && state_bytes <= StateBytes(kSmall))) continue;
    for (const int units : {kMaxClusterUnits / 2, kMaxClusterUnits}) {
      Plan plan = {.path = Path::kCluster,
                   .kernel = kernels.cluster[kind],
                   .kind = kind,
                   .units = units,
                   .blocks = static_cast<int>(CeilDiv(sweep.hidden, units)),
                   .shared_bytes = ClusterSharedBytes(kernels, capacity, kind)};
      if (plan.blocks > kMaxClusterBlocks) continue;
      plan.resident_groups = capacity.clusters[kind][plan.blocks];
      const int most_tiles = kind == kLarge && !sweep.backward ? kMaxTiles : 1;
      for (plan.tiles = 1; plan.tiles <= most_tiles; ++plan.tiles) AddWithTiles(sweep, plan, plans);
    }
  }
}

int SumsBytes(const Kernels& kernels, const Plan& plan) {
  return plan.splits * kTileSequences * SumsPitch(plan.units, kernels.rows) * kernels.sum_bytes;
}

void AddGridPlans(const Sweep& sweep, const Kernels& kernels, const Capacity& capacity,
                  std::vector<Plan>& plans) {
  const int64_t all_chunks = CeilDiv(int64_t{sweep.hidden} * kernels.message_bytes, kChunkBytes);
  for (int splits = 1; splits <= kWarps; splits *= 2) {
    for (int warps = splits; warps <= kWarps; warps += splits) {
      Plan plan = {.path = Path::kGrid, .kernel = kernels.grid, .units = warps / splits * kWarpUnits};
      plan.blocks = CeilDiv(sweep.hidden, plan.units);
      plan.resident_groups = capacity.cooperative_blocks / plan.blocks;
      if (plan.resident_groups == 0) continue;
      plan.splits = splits;
      plan.chunks = CeilDiv(all_chunks, splits);
      plan.shared_chunks =
          CeilDiv(Max(plan.chunks - kernels.register_chunks, 0), kernels.burst) * kernels.burst;
      plan.other_sums = SumsBytes(kernels, plan);
      plan.outbox = 2 * plan.other_sums;
      plan.weights = plan.outbox + kThreads * kernels.message_bytes;
      plan.shared_bytes =
          plan.weights + warps * plan.shared_chunks * kernels.rows * kWarpUnits * kChunkBytes;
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

// In cycles of an H100, for one step of all sequences.
double EstimateStep(const Sweep& sweep, const Kernels& kernels, const Plan& plan) {
  return static_cast<int>(plan.path) * 1000000 + Waves(plan) * plan.tiles * (500 + plan.units * plan.sequences);
}

}  // namespace

Status ListPlans(const Sweep& sweep, const Kernels& kernels, std::vector<Plan>& plans) {
  Capacity capacity;
  JAXOPS_TRY(FindCapacity(kernels, capacity));
  AddClusterPlans(sweep, kernels, capacity, plans);
  AddGridPlans(sweep, kernels, capacity, plans);
  plans.push_back(StepPlan(sweep, kernels));
  return Status::Ok();
}

Status ChoosePlan(const Sweep& sweep, const Kernels& kernels, Plan& plan) {
  std::vector<Plan> plans;
  JAXOPS_TRY(ListPlans(sweep, kernels, plans));
  if (sweep.path != Path::kAuto) {
    std::erase_if(plans, [&](const Plan& other) { return other.path != sweep.path; });
  }
  if (plans.empty()) return Status::Error("the forced path cannot run this layer on this GPU");
  plan = *std::ranges::min_element(
      plans, {}, [&](const Plan& other) { return EstimateStep(sweep, kernels, other); });
  return Status::Ok();
}

}  // namespace jaxops::recurrence
