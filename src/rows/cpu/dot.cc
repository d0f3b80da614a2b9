// Dot products of paired rows: the derivative of a map in its weights. Compiled once for each
// instruction set.
#include "rows/cpu/products.h"
#include "rows/cpu/slices.h"

namespace jaxops::rows {

using namespace JAXOPS_LEVEL;

template <typename T>
static void DotRows(const DotArgs args, int64_t outer, int64_t begin, int64_t end) {
  constexpr int kAhead = 8;
  const Shape& shape = args.shape;
  const auto locate = [&](const void* array, const Side& side, int64_t row) {
    return static_cast<const T*>(array) + side.Locate(row) +
           outer * side.example_rows * shape.row_size();
  };
  const auto divisor = [](const Side& side, int64_t row) -> Wide<T> {
    return side.divisors ? static_cast<const Wide<T>*>(side.divisors)[row] : 1;
  };
  const auto prefetch = [&](const void* array, const Side& side, int64_t entry) {
    if (side.addressing != Addressing::kIndices || entry >= end) return;
    const int64_t row = side.RowOfId(side.index[entry]);
    if (row >= 0) PrefetchRow(locate(array, side, row), Min<int64_t>(shape.row_size(), 256));
  };
  RowCursor sources(args.source, shape.entries, begin), targets(args.target, shape.entries, begin);
  Wide<T>* out = static_cast<Wide<T>*>(args.out) + (outer * shape.entries + begin) * shape.heads;
  for (int64_t entry = begin; entry < end; ++entry, out += shape.heads) {
    prefetch(args.x, args.source, entry + kAhead);
    prefetch(args.y, args.target, entry + kAhead);
    const int64_t source = sources(entry), target = targets(entry);
    if (source < 0 || target < 0) {
      std::fill_n(out, shape.heads, 0);
      continue;
    }
    const T *x = locate(args.x, args.source, source), *y = locate(args.y, args.target, target);
    for (int64_t head = 0; head < shape.heads; ++head) {
      out[head] = Dot(x + head * shape.width, y + head * shape.width, shape.width) /
                  (divisor(args.source, source) * divisor(args.target, target));
    }
  }
}

template <>
Status RunAt<kLevel>(const DotArgs& args, const cpu::Threads& threads) {
  const int64_t entries = args.shape.entries, total = args.shape.outer * entries;
  const int64_t size = CeilDiv(cpu::kTaskBytes, args.shape.row_size() * ByteWidth(args.dtype) + 32);
  return DispatchDType(args.dtype, [&]<typename T>(T) {
    threads.ForEach(CeilDiv(total, size), [&](int64_t task) {
      for (int64_t at = task * size, last = Min(at + size, total); at < last;) {
        const int64_t begin = at % entries, count = Min(entries - begin, last - at);
        DotRows<T>(args, at / entries, begin, begin + count);
        at += count;
      }
    });
    return Status::Ok();
  });
}

}  // namespace jaxops::rows
