// The one kernel of the broadcast engine.
#include "broadcast/cuda/writer.cuh"
#include "cuda/dispatch.cuh"

namespace jaxops::broadcast {
namespace {

// A general float division takes longer than loading its operands. This one refines a reciprocal
// once, which is exact where the quotient is, and else within an ulp. The compiler keeps all that
// depends on a fixed divisor out of the loop.
__device__ float Divide(float dividend, float divisor) {
  // Keeps both the divisor and its reciprocal normal.
  const float scale = fabsf(divisor) < 0x1p-126f ? 0x1p24f : fabsf(divisor) > 0x1p126f ? 0.25f : 1;
  dividend *= scale, divisor *= scale;
  const float reciprocal = cuda::NormalReciprocal(divisor), estimate = dividend * reciprocal;
  const float remainder = fmaf(-estimate, divisor, dividend);
  return isfinite(remainder) ? fmaf(remainder, reciprocal, estimate) : estimate;
}

__device__ double Divide(double dividend, double divisor) { return dividend / divisor; }

template <int kSize, Arithmetic kArithmetic>
constexpr int kBatchSteps = BatchSteps(kSize, kArithmetic);

// The most that leave a thread enough registers.
template <typename T, int kSize, Arithmetic kArithmetic, Role kFixed>
constexpr int kResidentBlocks = [] {
  if (sizeof(T) == 8) return 2;
  if (kArithmetic == Arithmetic::kAdd) return 4;
  const bool is_light = kFixed == kY || (kFixed == kX && kArithmetic == Arithmetic::kMultiply);
  return is_light || kSize == 1 ? 3 : 2;
}();

template <typename T, int kSize, Arithmetic kArithmetic, Role kFixed, Role kRole>
using OperandReader = std::conditional_t<
    kArithmetic == Arithmetic::kAdd, NoReader,
    Reader<T, kSize, kRole == kFixed ? 1 : kBatchSteps<kSize, kArithmetic>, kRole>>;

// kAdd stands for kSubtract too.
template <typename T, int kSize, Arithmetic kArithmetic, Role kFixed>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T, kSize, kArithmetic, kFixed>)
    GradientsKernel(const __grid_constant__ Plan plan) {
  constexpr int kSteps = kBatchSteps<kSize, kArithmetic>;
  const Place place = plan.Locate<3>(blockIdx.x, threadIdx.x * kSize);
  Reader<T, kSize, kSteps, kCotangent> g(plan, place);
  g.Request(place.steps);
  OperandReader<T, kSize, kArithmetic, kFixed, kX> x(plan, place);
  OperandReader<T, kSize, kArithmetic, kFixed, kY> y(plan, place);
  x.Request(place.steps), y.Request(place.steps);
  x.ReadIfFixed(plan, place), y.ReadIfFixed(plan, place);
  Writer<T, kSize, kSteps, kDx> dx(plan, place);
  Writer<T, kSize, kSteps, kDy> dy(plan, place);
  dx.Prepare(plan, place);
  dy.Prepare(plan, place);

#pragma unroll 1
  for (int first = 0; first < place.block_steps; first += kSteps) {
    const int steps_left = place.steps - first;
    g.Receive(), x.Receive(), y.Receive();
    if constexpr (kArithmetic == Arithmetic::kAdd) {
      const Wide<T> sign = plan.arithmetic == Arithmetic::kSubtract ? -1 : 1;
      dx.Put(steps_left, [&](int step, int i) { return g(step, i); });
      dy.Put(steps_left, [&](int step, int i) { return g(step, i) * sign; });
    } else if constexpr (kArithmetic == Arithmetic::kMultiply) {
      dx.Put(steps_left, [&](int step, int i) { return g(step, i) * y(step, i); });
      dy.Put(steps_left, [&](int step, int i) { return g(step, i) * x(step, i); });
    } else {
      Wide<T> quotients[kSteps][kSize];
#pragma unroll
      for (int n = 0; n < kSteps * kSize; ++n) {
        const int step = n / kSize, i = n % kSize;
        quotients[step][i] = Divide(g(step, i), y(step, i));
      }
      dx.Put(steps_left, [&](int step, int i) { return quotients[step][i]; });
      dy.Put(steps_left,
             [&](int step, int i) { return -quotients[step][i] * Divide(x(step, i), y(step, i)); });
    }
    // The next loads travel while the block sums.
    g.Request(steps_left - kSteps), x.Request(steps_left - kSteps), y.Request(steps_left - kSteps);
    if (dx.is_stepwise() || dy.is_stepwise()) {
      __syncthreads();
      if (dx.is_stepwise()) dx.SumShared(first, kSteps);
      if (dy.is_stepwise()) dy.SumShared(first, kSteps);
      __syncthreads();
    }
  }
  dx.Finish(place.steps > 0);
  dy.Finish(place.steps > 0);
}

template <typename T, int kSize, Arithmetic kArithmetic>
auto* KernelFor(Role fixed) {
  if (fixed == kX) return GradientsKernel<T, kSize, kArithmetic, kX>;
  if (fixed == kY) return GradientsKernel<T, kSize, kArithmetic, kY>;
  return GradientsKernel<T, kSize, kArithmetic, kRoles>;
}

template <typename T, int kSize>
auto* KernelFor(const Plan& plan) {
  using enum Arithmetic;
  if (plan.arithmetic == kMultiply) return KernelFor<T, kSize, kMultiply>(plan.fixed_operand);
  if (plan.arithmetic == kDivide) return KernelFor<T, kSize, kDivide>(plan.fixed_operand);
  return GradientsKernel<T, kSize, kAdd, kRoles>;
}

}  // namespace

Status Launch(const Plan& plan, cudaStream_t stream) {
  return cuda::DispatchDType(plan.streams[kCotangent].array.dtype, [&]<typename T>(T) {
    if constexpr (cuda::kIsFloat<T>) {
      auto* kernel = plan.vector_size == 1 ? KernelFor<T, 1>(plan)
                                           : KernelFor<T, kVectorBytes / sizeof(T)>(plan);
      return cuda::Launch(kernel, {plan.blocks, plan.shared_bytes, plan.threads}, stream, plan);
    } else {
      return Status::Error("integers have no gradients");
    }
  });
}

}  // namespace jaxops::broadcast
