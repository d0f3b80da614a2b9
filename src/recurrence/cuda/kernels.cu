// Compiled once for each JAXOPS_PRECISION, so that the build can run them in parallel.
#include "recurrence/cuda/kernels.h"

#include <tuple>

#include "recurrence/cuda/built_in_passes.cuh"
#include "recurrence/cuda/loops.cuh"

namespace jaxops::recurrence {

template <typename Pass, ClusterKind kKind>
__global__ void __launch_bounds__(kThreads, kKind == kSharing ? 2 : 1)
    ClusterKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan, int) {
#if __CUDA_ARCH__ >= 900
  RunLoop<Pass, Path::kCluster, kKind, false>(sweep, plan, 0);
#endif
}

template <typename Pass, bool kIsPaired>
__global__ void __launch_bounds__(kThreads, 1)
    GridKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan,
               int first_group) {
#if __CUDA_ARCH__ < 900
  if constexpr (!kIsPaired)
#endif
    RunLoop<Pass, Path::kGrid, kSmall, kIsPaired>(sweep, plan, first_group);
}

template <typename Pass>
__global__ void __launch_bounds__(kThreads, 1)
    StepKernel(const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan, int step) {
  RunStep<Pass>(sweep, plan, step);
}

// Float64's sums would leave no registers for weights.
template <typename Pass>
constexpr bool kIsPersistent = sizeof(typename Pass::Real) == 4;

template <typename Pass, bool kIsPaired>
GridKernelShape GridShapeOf() {
  using Shape = GridShape<Pass, kIsPaired>;
  return {nullptr, Shape::kRows, Shape::kRegisterChunks, Shape::kBurst};
}

// With no kernel yet.
template <typename Pass>
Kernels SizesOf() {
  Kernels kernels = {
      .grid = {GridShapeOf<Pass, false>(), GridShapeOf<Pass, true>()},
      .rows = Pass::kRows,
      .message_bytes = sizeof(typename Pass::Message),
      .sum_bytes = sizeof(typename PartialSums<typename Pass::Real, Pass::kRows>::Slot),
      .step_tiles = kStepTiles<Pass>,
      .tensor = Pass::Math::kTensor};
  if constexpr (kIsPersistent<Pass>) {
    kernels.cluster_shared_bytes[kSmall] = ClusterLoop<Pass, kSmall>::kSharedBytes;
    kernels.cluster_shared_bytes[kSharing] = ClusterLoop<Pass, kSharing>::kSharedBytes;
    kernels.cluster_shared_bytes[kLarge] = ClusterLoop<Pass, kLarge>::kSharedBytes;
  }
  return kernels;
}

template <template <typename, typename, bool, bool> typename AnyPass, typename Cell, typename Math,
          bool kTakesCuts>
Kernels KernelsOfPass() {
  using Pass = AnyPass<Cell, Math, true, kTakesCuts || !Math::kTensor>;
  const auto address = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
  Kernels kernels = SizesOf<Pass>();
  kernels.step = address(StepKernel<AnyPass<Cell, Math, true, true>>);
  kernels.unaligned_step = address(StepKernel<AnyPass<Cell, Math, false, true>>);
  if constexpr (kIsPersistent<Pass>) {
    kernels.cluster[kSmall] = address(ClusterKernel<Pass, kSmall>);
    kernels.cluster[kLarge] = address(ClusterKernel<Pass, kLarge>);
    // Without tensor cores, one block's arithmetic already fills the time.
    if constexpr (Math::kTensor) kernels.cluster[kSharing] = address(ClusterKernel<Pass, kSharing>);
    kernels.grid[0].kernel = address(GridKernel<Pass, false>);
    if constexpr (Pass::kIsBackward && Cell::kGates > 1 && Math::kTensor)
      kernels.grid[1].kernel = address(GridKernel<Pass, true>);
  }
  return kernels;
}

template <Precision kPrecision>
using MathOf =
    std::tuple_element_t<static_cast<int>(kPrecision),
                         std::tuple<Float16Math, BFloat16Math, Tf32Math, Float32Math, Float64Math>>;

template <Precision kPrecision>
Kernels KernelsAt<kPrecision>::Find(Cell cell, bool backward, bool has_cuts) {
  using Math = MathOf<kPrecision>;
  const auto of = [&]<typename CellType>(CellType) {
    const auto with = [&]<bool kTakesCuts>(std::bool_constant<kTakesCuts>) {
      return backward ? KernelsOfPass<BackwardPass, CellType, Math, kTakesCuts>()
                      : KernelsOfPass<ForwardPass, CellType, Math, kTakesCuts>();
    };
    return has_cuts ? with(std::true_type{}) : with(std::false_type{});
  };
  return cell == Cell::kLstm ? of(Lstm{}) : cell == Cell::kGru ? of(Gru{}) : of(Rnn{});
}

template <int kCount>
struct WithGates : Lstm {
  static constexpr int kGates = kCount;
};

template <typename Math, int kGates = kMaxGates>
Kernels SizesWith(int gates, bool backward) {
  if constexpr (kGates > 1) {
    if (gates < kGates) return SizesWith<Math, kGates - 1>(gates, backward);
  }
  return backward ? SizesOf<BackwardPass<WithGates<kGates>, Math, true, true>>()
                  : SizesOf<ForwardPass<WithGates<kGates>, Math, true, true>>();
}

template <Precision kPrecision>
Kernels KernelsAt<kPrecision>::Sizes(int gates, bool backward) {
  return SizesWith<MathOf<kPrecision>>(gates, backward);
}

template struct KernelsAt<Precision::JAXOPS_PRECISION>;

}  // namespace jaxops::recurrence
