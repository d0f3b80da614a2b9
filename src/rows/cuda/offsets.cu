// Turns counts into offsets without overflow.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_scan.cuh>
#include <limits>

#include "cuda/launch.cuh"
#include "rows/cuda/engine.h"

namespace jaxops::rows {
namespace {

using namespace jaxops::cuda;

// Associative on [-1, limit]: -1 absorbs everything, and other sums stop at the limit.
template <typename Offset>
struct SaturatingSum {
  Offset limit;
  __host__ __device__ Offset operator()(Offset a, Offset b) const {
    return (a | b) < 0 ? -1 : a + Min<Offset>(b, limit - a);
  }
};

// The scan has one item more than there are counts, whose value it does not use.
template <typename Count, typename Offset>
struct ClampedCount {
  const Count* counts;
  int64_t last;
  Count limit;
  __host__ __device__ Offset operator()(int64_t row) const {
    return Min(Max<Count>(counts[Min(row, last)], -1), limit);
  }
};

template <typename Count, typename Offset>
Status Scan(const OffsetsArgs& args, Workspace workspace, cudaStream_t stream) {
  const Count limit = Min<int64_t>(args.entries, std::numeric_limits<Count>::max());
  const auto counts = thrust::make_transform_iterator(
      thrust::counting_iterator<int64_t>(0),
      ClampedCount<Count, Offset>{static_cast<const Count*>(args.counts.data), args.rows - 1,
                                  limit});
  char* scratch = nullptr;
  size_t scratch_bytes = 0;
  const auto scan = [&] {
    return Check(cub::DeviceScan::ExclusiveScan(
        scratch, scratch_bytes, counts, static_cast<Offset*>(args.offsets),
        SaturatingSum<Offset>{static_cast<Offset>(args.entries)}, Offset{0}, args.rows + 1,
        stream));
  };
  JAXOPS_TRY(scan());  // Without scratch memory, CUB only says how much it needs.
  JAXOPS_TRY(workspace.Take(scratch_bytes, scratch));
  return scan();
}

}  // namespace

Status Run(const OffsetsArgs& args, Workspace workspace, cudaStream_t stream) {
  if (args.counts.is_64_bit) {
    return args.offsets_are_64_bit ? Scan<int64_t, int64_t>(args, workspace, stream)
                                   : Scan<int64_t, int32_t>(args, workspace, stream);
  }
  return args.offsets_are_64_bit ? Scan<int32_t, int64_t>(args, workspace, stream)
                                 : Scan<int32_t, int32_t>(args, workspace, stream);
}

}  // namespace jaxops::rows
