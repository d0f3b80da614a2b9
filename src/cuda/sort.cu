// The one place that instantiates CUB's radix sort, which is slow to compile.
#include "cuda/sort.h"

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <type_traits>

#include "cuda/launch.cuh"

namespace jaxops::cuda {

template <typename Index>
Status SortPairs(Index*& keys, Index*& values, int64_t count, int64_t max_key, Workspace& workspace,
                 cudaStream_t stream) {
  using Bits = std::make_unsigned_t<Index>;
  cub::DoubleBuffer<Bits> key_buffers(reinterpret_cast<Bits*>(keys), nullptr);
  cub::DoubleBuffer<Bits> value_buffers(reinterpret_cast<Bits*>(values), nullptr);
  JAXOPS_TRY(workspace.Take(count, key_buffers.d_buffers[1]));
  JAXOPS_TRY(workspace.Take(count, value_buffers.d_buffers[1]));

  const int key_bits = std::bit_width(static_cast<uint64_t>(max_key));
  char* scratch = nullptr;
  size_t scratch_bytes = 0;
  const auto sort = [&] {
    return Check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, key_buffers, value_buffers,
                                                 static_cast<Index>(count), 0, key_bits, stream));
  };
  JAXOPS_TRY(sort());  // Without scratch memory, CUB only says how much it needs.
  Workspace borrowed = workspace;
  JAXOPS_TRY(borrowed.Take(scratch_bytes, scratch));
  JAXOPS_TRY(sort());

  keys = reinterpret_cast<Index*>(key_buffers.Current());
  values = reinterpret_cast<Index*>(value_buffers.Current());
  return Status::Ok();
}

template Status SortPairs(int32_t*&, int32_t*&, int64_t, int64_t, Workspace&, cudaStream_t);
template Status SortPairs(int64_t*&, int64_t*&, int64_t, int64_t, Workspace&, cudaStream_t);

}  // namespace jaxops::cuda
