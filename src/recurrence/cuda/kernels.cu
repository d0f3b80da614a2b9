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

template <typename Pass>
__global__ void __launch_bounds__(kThreads, 1)
    GridKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan,
               int first_group) {
  const Group group(sweep, plan, first_group);
  GridLoop<Pass>(sweep, plan, group).Run();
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

template <template <typename, typename, bool> typename AnyPass, typename Cell, typename Math>
Kernels KernelsOfPass() {
  using Pass = AnyPass<Cell, Math, true>;
  Kernels kernels = {
      .step = reinterpret_cast<const void*>(StepKernel<Pass>),
      .unaligned_step = reinterpret_cast<const void*>(StepKernel<AnyPass<Cell, Math, false>>),
      .rows = Pass::kRows,
      .message_bytes = sizeof(typename Pass::Message),
      .sum_bytes = sizeof(typename PartialSums<typename Pass::Real, Pass::kRows>::Slot),
      .register_chunks = GridShape<Pass>::kRegisterChunks,
      .burst = GridShape<Pass>::kBurst,
      .step_tiles = kStepTiles<Pass>,
      .tensor = Pass::Math::kTensor};
  // Float64's sums would leave no registers for weights.
  if constexpr (sizeof(typename Pass::Real) == 4) {
    AddClusterKernel<Pass, kSmall>(kernels);
    AddClusterKernel<Pass, kLarge>(kernels);
    // Without tensor cores, one block's arithmetic already fills the time.
    if constexpr (Pass::Math::kTensor) AddClusterKernel<Pass, kSharing>(kernels);
    kernels.grid = reinterpret_cast<const void*>(GridKernel<Pass>);
  }
  return kernels;
}

template <Precision kPrecision>
Kernels FindKernels(Cell cell, bool backward) {
  using Maths = std::tuple<Float16Math, BFloat16Math, Tf32Math, Float32Math, Float64Math>;
  using Math = std::tuple_element_t<static_cast<int>(kPrecision), Maths>;
  const auto of = [&]<typename CellType>(CellType) {
    return backward ? KernelsOfPass<BackwardPass, CellType, Math>()
                    : KernelsOfPass<ForwardPass, CellType, Math>();
  };
  return cell == Cell::kLstm ? of(Lstm{}) : cell == Cell::kGru ? of(Gru{}) : of(Rnn{});
}

template Kernels FindKernels<Precision::JAXOPS_PRECISION>(Cell, bool);

}  // namespace jaxops::recurrence
