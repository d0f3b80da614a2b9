// Dot products of paired rows, which are also the derivative of a map in its weights.
#include <bit>

#include "cuda/dispatch.cuh"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"
#include "rows/cuda/engine.h"

namespace jaxops::rows {
namespace {

using namespace jaxops::cuda;

// A block computes `tile_size` consecutive results, each by a group of `lanes` (a power of two).
template <typename T, int kSize>
__global__ __launch_bounds__(kBlockSize) void DotRows(const __grid_constant__ DotArgs args,
                                                      int tile_size, int lanes) {
  constexpr int kBatch = 4;
  struct __align__(16) Pair {
    const T *x, *y;  // none if the entry is absent
  };
  __shared__ Pair pairs[kBlockSize];
  __shared__ Wide<T> sums[kBlockSize];

  const Shape& shape = args.shape;
  const int64_t result = int64_t{blockIdx.x} * tile_size + threadIdx.x;
  const bool has_result =
      threadIdx.x < tile_size && result < shape.outer * shape.entries * shape.heads;
  Pair pair = {};
  Wide<T> divisor = 1;
  if (has_result) {
    const int64_t head = result % shape.heads, entry = result / shape.heads % shape.entries;
    const int64_t outer = result / shape.heads / shape.entries;
    const int64_t source = args.source.RowOfEntry(entry, shape.entries);
    const int64_t target = args.target.RowOfEntry(entry, shape.entries);
    const auto locate = [&](const void* array, const Side& side, int64_t row) {
      if (side.divisors) divisor *= static_cast<const Wide<T>*>(side.divisors)[row];
      return static_cast<const T*>(array) + side.Locate(row) +
             outer * side.example_rows * shape.row_size() + head * shape.width;
    };
    if (source >= 0 && target >= 0) {
      pair = {locate(args.x, args.source, source), locate(args.y, args.target, target)};
    }
  }
  pairs[threadIdx.x] = pair;
  __syncthreads();

  const int groups = kBlockSize / lanes, group = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  for (int batch = 0; batch < tile_size; batch += kBatch * groups) {
    const int first = batch + group * kBatch;
    Pair mine[kBatch] = {};
    Wide<T> sum[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k < tile_size) mine[k] = pairs[first + k];
    }
    for (int64_t column = lane * kSize; column < shape.width; column += lanes * kSize) {
      Vector<T, kSize> x[kBatch] = {}, y[kBatch] = {};
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (!mine[k].x) continue;
        x[k] = Vector<T, kSize>::Load(mine[k].x + column);
        y[k] = Vector<T, kSize>::Load(mine[k].y + column);
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        Wide<T> piece = 0;
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          piece += static_cast<Wide<T>>(x[k][i]) * static_cast<Wide<T>>(y[k][i]);
        }
        sum[k] += piece;
      }
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) sum[k] += __shfl_xor_sync(kAllLanes, sum[k], distance);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (lane == 0 && first + k < tile_size) sums[first + k] = sum[k];
    }
  }
  __syncthreads();
  if (has_result) static_cast<Wide<T>*>(args.out)[result] = sums[threadIdx.x] / divisor;
}

}  // namespace

Status Run(const DotArgs& args, cudaStream_t stream) {
  const int64_t results = args.shape.outer * args.shape.entries * args.shape.heads;
  return DispatchDType(args.dtype, [&]<typename T>(T) {
    return DispatchVectorSize<T>(args.shape.width, {args.x, args.y}, [&](auto size) {
      // Four vectors a lane spare most of the shuffles; eight lanes still read whole cache lines.
      const uint64_t vectors = args.shape.width / size;
      const int lanes =
          std::bit_ceil<uint64_t>(Clamp(vectors / 4, Clamp(vectors, 1, 8), kWarpSize));
      // Small calls take smaller tiles, to reach every multiprocessor.
      const int tile_size =
          Clamp(results / 512, Min(4 * kBlockSize / lanes, kBlockSize), kBlockSize);
      return Launch(DotRows<T, size>, {CeilDiv(results, tile_size)}, stream, args, tile_size,
                    lanes);
    });
  });
}

}  // namespace jaxops::rows
