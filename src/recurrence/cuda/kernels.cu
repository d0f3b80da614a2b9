// Compiled once for each JAXOPS_PRECISION, so that the build can run them in parallel.
#include "recurrence/cuda/kernels.h"

#include <tuple>

#include "recurrence/cuda/cluster_backward.cuh"
#include "recurrence/cuda/cluster_forward.cuh"
#include "recurrence/cuda/grid.cuh"
#include "recurrence/cuda/step.cuh"

namespace jaxops::recurrence {

template <typename Pass, ClusterKind kKind>
using ClusterLoop = std::conditional_t<Pass::kIsBackward, ClusterBackward<Pass, kKind>,
                                       ClusterForward<Pass, kKind>>;

template <typename Pass, ClusterKind kKind>
__global__ void __launch_bounds__(kThreads, kKind == kSharing ? 2 : 1)
    ClusterKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan, int) {
#if __CUDA_ARCH__ >= 900
  const Group group(sweep, plan, 0);
  ClusterLoop<Pass, kKind>(sweep, plan, group).Run(sweep, plan, group);
#endif
}

template <typename Pass, bool kIsPaired>
__global__ void __launch_bounds__(kThreads, 1)
    GridKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan,
               int first_group) {
#if __CUDA_ARCH__ < 900
  if constexpr (!kIsPaired)
#endif
  {
    const Group group(sweep, plan, first_group);
    GridLoop<Pass, kIsPaired>(sweep, plan, group).Run();
  }
}

template <typename Pass>
__global__ void __launch_bounds__(kThreads, 1)
    StepKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan, int step) {
  RunStep<Pass>(sweep, plan, step);
}

template <typename Pass, ClusterKind kKind>
void AddClusterKernel(Kernels& kernels) {
  kernels.cluster[kKind] = reinterpret_cast<const void*>(ClusterKernel<Pass, kKind>);
  kernels.cluster_shared_bytes[kKind] = ClusterLoop<Pass, kKind>::kSharedBytes;
}

template <typename Pass, bool kIsPaired>
GridKernelShape GridKernelOf() {
  using Shape = GridShape<Pass, kIsPaired>;
  return {reinterpret_cast<const void*>(GridKernel<Pass, kIsPaired>), Shape::kRows,
          Shape::kRegisterChunks, Shape::kBurst};
}

template <template <typename, typename, bool, bool> typename AnyPass, typename Cell, typename Math,
          bool kTakesCuts>
Kernels KernelsOfPass() {
  using Pass = AnyPass<Cell, Math, true, kTakesCuts || !Math::kTensor>;
  Kernels kernels = {
      .step = reinterpret_cast<const void*>(StepKernel<AnyPass<Cell, Math, true, true>>),
      .unaligned_step = reinterpret_cast<const void*>(StepKernel<AnyPass<Cell, Math, false, true>>),
      .rows = Pass::kRows,
      .message_bytes = sizeof(typename Pass::Message),
      .sum_bytes = sizeof(typename PartialSums<typename Pass::Real, Pass::kRows>::Slot),
      .step_tiles = kStepTiles<Pass>,
      .tensor = Pass::Math::kTensor};
  // Float64's sums would leave no registers for weights.
  if constexpr (sizeof(typename Pass::Real) == 4) {
    AddClusterKernel<Pass, kSmall>(kernels);
    AddClusterKernel<Pass, kLarge>(kernels);
    // Without tensor cores, one block's arithmetic already fills the time.
    if constexpr (Pass::Math::kTensor) AddClusterKernel<Pass, kSharing>(kernels);
    kernels.grid[0] = GridKernelOf<Pass, false>();
    if constexpr (Pass::kIsBackward && Cell::kGates > 1 && Math::kTensor)
      kernels.grid[1] = GridKernelOf<Pass, true>();
  }
  return kernels;
}

template <Precision kPrecision>
Kernels FindKernels(Cell cell, bool backward, bool has_cuts) {
  using Maths = std::tuple<Float16Math, BFloat16Math, Tf32Math, Float32Math, Float64Math>;
  using Math = std::tuple_element_t<static_cast<int>(kPrecision), Maths>;
  const auto of = [&]<typename CellType>(CellType) {
    const auto with = [&]<bool kTakesCuts>(std::bool_constant<kTakesCuts>) {
      return backward ? KernelsOfPass<BackwardPass, CellType, Math, kTakesCuts>()
                      : KernelsOfPass<ForwardPass, CellType, Math, kTakesCuts>();
    };
    return has_cuts ? with(std::true_type{}) : with(std::false_type{});
  };
  return cell == Cell::kLstm ? of(Lstm{}) : cell == Cell::kGru ? of(Gru{}) : of(Rnn{});
}

template Kernels FindKernels<Precision::JAXOPS_PRECISION>(Cell, bool, bool);

}  // namespace jaxops::recurrence
