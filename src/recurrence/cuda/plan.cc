#include "recurrence/cuda/plan.h"

#include <algorithm>

#include "recurrence/cuda/capacity.h"

namespace jaxops::recurrence {
namespace {

int64_t Layers(const Sweep& sweep) { return int64_t{sweep.models} * sweep.directions; }

// Fills in what follows from the path, units, splits, tiles and sequences.
Plan Complete(const Sweep& sweep, const Kernels& kernels, Plan plan) {
  const int message_bytes = sweep.hidden * kernels.message_bytes;
  plan.blocks = CeilDiv(sweep.hidden, plan.units);
  plan.chunks = CeilDiv(CeilDiv(message_bytes, kChunkBytes), plan.splits);
  plan.parts = CeilDiv(sweep.batch, plan.tiles * plan.sequences);
  plan.groups = Layers(sweep) * plan.parts;

  if (plan.path == Path::kCluster) {
    plan.shared_bytes = kernels.cluster_shared_bytes;
    return plan;
  }
  const int sums_bytes =
      plan.splits * kTileSequences * SumsPitch(plan.units, kernels.rows) * kernels.sum_bytes;
  if (plan.path == Path::kStep) {
    plan.shared_bytes = plan.tiles * sums_bytes;
    return plan;
  }
  const int warps = plan.units / kWarpUnits * plan.splits;
  plan.shared_chunks =
      CeilDiv(Max(plan.chunks - kernels.register_chunks, 0), kernels.burst) * kernels.burst;
  plan.other_sums = CeilDiv(sums_bytes, 128) * 128;
  plan.outbox = 2 * plan.other_sums;
  plan.weights = plan.outbox + kThreads * kernels.message_bytes;
  plan.shared_bytes =
      plan.weights + warps * plan.shared_chunks * kernels.rows * kWarpUnits * kChunkBytes;
  return plan;
}

int64_t Waves(const Plan& plan) { return CeilDiv(plan.groups, plan.resident_groups); }

// Of the tiles that fit, adds the smallest that takes no more waves than the largest.
void AddPersistent(const Sweep& sweep, const Kernels& kernels, const Capacity& capacity, Plan plan,
                   std::vector<Plan>& plans) {
  const int blocks = CeilDiv(sweep.hidden, plan.units);
  plan.resident_groups = plan.path == Path::kGrid      ? capacity.cooperative_blocks / blocks
                         : blocks <= kMaxClusterBlocks ? capacity.clusters[blocks]
                                                       : 0;
  if (plan.resident_groups == 0) return;
  Plan best = {};
  const int most_sequences = Min(kTileSequences, kThreads / plan.units);
  for (plan.sequences = 1; plan.sequences <= most_sequences; ++plan.sequences) {
    plan = Complete(sweep, kernels, plan);
    if (plan.shared_bytes > capacity.shared_bytes) break;
    if (best.groups == 0 || Waves(plan) < Waves(best)) best = plan;
  }
  if (best.groups > 0) plans.push_back(best);
}

// In cycles of an H100, for one step of all sequences.
double EstimateStep(const Sweep& sweep, const Kernels& kernels, const Plan& plan) {
  return static_cast<int>(plan.path) * 1000000 + Waves(plan) * plan.tiles * (500 + plan.units * plan.sequences);
}

}  // namespace

Status ListPlans(const Sweep& sweep, const Kernels& kernels, std::vector<Plan>& plans) {
  Capacity capacity;
  JAXOPS_TRY(FindCapacity(kernels, capacity));
  for (int tiles = 1; tiles <= kMaxTiles; ++tiles) {
    for (int units = kWarpUnits; units <= kWarps * kWarpUnits; units += kWarpUnits) {
      for (int splits = 1; units / kWarpUnits * splits <= kWarps; splits *= 2) {
        const Plan plan = {.path = Path::kGrid, .units = units, .splits = splits, .tiles = tiles};
        AddPersistent(sweep, kernels, capacity, plan, plans);
      }
      if (units <= kMaxClusterUnits && sweep.hidden * ByteWidth(sweep.dtype) <= kMaxClusterStateBytes) {
        const Plan plan = {.path = Path::kCluster, .units = units, .splits = 1, .tiles = tiles};
        AddPersistent(sweep, kernels, capacity, plan, plans);
      }
    }
  }
  plans.push_back(Complete(sweep, kernels,
                           {.path = Path::kStep,
                            .units = kWarpUnits,
                            .splits = kWarps,
                            .tiles = kernels.step_tiles,
                            .sequences = kTileSequences,
                            .resident_groups = 1}));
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
