// The one place that instantiates CUB's radix sort, which is slow to compile.
#include "cuda/sort.h"

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <type_traits>

#include "cuda/launch.cuh"

namespace jaxops::cuda {

bool SortsInOddPasses(int64_t max_key) {
  return CeilDiv(std::bit_width(static_cast<uint64_t>(max_key)), 8) % 2;
}

template <typename Index>
Status SortPairs(Pairs<Index>& pairs, Pairs<Index> spare, int64_t count, int64_t max_key,
                 Workspace workspace, cudaStream_t stream) {
  using Bits = std::make_unsigned_t<Index>;
  const auto bits = [](Index* list) { return reinterpret_cast<Bits*>(list); };
  cub::DoubleBuffer<Bits> key_buffers(bits(pairs.keys), bits(spare.keys));
  cub::DoubleBuffer<Bits> value_buffers(bits(pairs.values), bits(spare.values));

  const int key_bits = std::bit_width(static_cast<uint64_t>(max_key));
  char* scratch = nullptr;
  size_t scratch_bytes = 0;
  const auto sort = [&] {
    return Check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, key_buffers, value_buffers,
                                                 static_cast<Index>(count), 0, key_bits, stream));
  };
  JAXOPS_TRY(sort());  // Without scratch memory, CUB only says how much it needs.
  JAXOPS_TRY(workspace.Take(scratch_bytes, scratch));
  JAXOPS_TRY(sort());
  if (key_buffers.selector == 1) pairs = spare;
  return Status::Ok();
}

template Status SortPairs(Pairs<int32_t>&, Pairs<int32_t>, int64_t, int64_t, Workspace,
                          cudaStream_t);
template Status SortPairs(Pairs<int64_t>&, Pairs<int64_t>, int64_t, int64_t, Workspace,
                          cudaStream_t);

}  // namespace jaxops::cuda
