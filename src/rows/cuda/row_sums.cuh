// The sum of any run of sorted entries, by one thread for its columns.
//
// A row may own millions of entries. So pieces of 32 entries that lie within one row are summed
// first, then pieces of 32 such pieces, and so on. A row is then at most 62 items of each level.
#pragma once

#include "cuda/vector.cuh"
#include "rows/cuda/tiles.cuh"

namespace jaxops::rows {

constexpr int kPieceBits = 5, kPiece = 1 << kPieceBits;
constexpr int kMaxLevels = 4;

// Entries, rows and the width are below 2^31.
struct SortedEntries {
  int count, width;
  int absent;  // the row of entries without one, which come last
  const int32_t* rows;
  const int32_t* sources;
  const void* scales;  // in the accumulation type, or none
  const void* x;
  int levels;
  void* pieces[kMaxLevels];  // [count >> kPieceBits * (level + 1), width]
};

template <typename T, int kSize>
struct RowSum {
  Wide<T> values[kSize] = {};

  // Level 0 has the entries themselves.
  template <int kBatch>
  __device__ void AddItems(const SortedEntries& sorted, int level, int begin, int count,
                           int column) {
    if (level > 0) {
      const auto* pieces = static_cast<const Wide<T>*>(sorted.pieces[level - 1]);
      AddRows<kBatch>(pieces + column, sorted.width, nullptr, count,
                      [&](int k) { return begin + k; });
      return;
    }
    const auto* scales = static_cast<const Wide<T>*>(sorted.scales);
    AddRows<kBatch>(static_cast<const T*>(sorted.x) + column, sorted.width,
                    scales ? scales + begin : nullptr, count,
                    [&](int k) { return __ldg(sorted.sources + begin + k); });
  }

  // Climbs through the levels, and takes from each what lies outside the next one's pieces.
  __device__ void AddRun(const SortedEntries& sorted, uint32_t begin, uint32_t end, int column) {
#pragma unroll 1
    for (int level = 0; begin < end;) {
      const uint32_t first_piece = (begin + kPiece - 1) / kPiece, end_piece = end / kPiece;
      uint32_t from = begin, to = end;
      if (level == sorted.levels || first_piece >= end_piece) {
        begin = end;
      } else if (begin % kPiece != 0) {
        begin = to = first_piece * kPiece;
      } else if (end % kPiece != 0) {
        end = from = end_piece * kPiece;
      } else {
        begin = first_piece, end = end_piece, ++level;
        continue;
      }
      AddItems<4>(sorted, level, from, to - from, column);
    }
  }

 private:
  // A batch's loads are in flight together.
  template <int kBatch, typename Element, typename RowOf>
  __device__ void AddRows(const Element* x, int width, const Wide<T>* scales, int count,
                          RowOf row_of) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      int rows[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) rows[k] = row_of(Min(first + k, count - 1));
      Vector<Element, kSize> loaded[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        loaded[k] = Vector<Element, kSize>::Load(x + uint64_t{unsigned(rows[k])} * unsigned(width));
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const bool is_item = first + k < count;
        const Wide<T> scale = is_item && scales ? __ldg(scales + first + k) : 1;
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (is_item) values[i] += scale * static_cast<Wide<T>>(loaded[k][i]);
        }
      }
    }
  }
};

// Sums each piece of `level` that lies within one row. A thread takes one vector of one piece.
template <typename T, int kSize>
__global__ __launch_bounds__(kBlockSize,
                             4) void SumPieces(const __grid_constant__ SortedEntries sorted,
                                               int level, FastDivisor piece_of_thread) {
  const int bits = kPieceBits * level;
  const int64_t piece = piece_of_thread.Divide(GlobalThread());
  if (piece >= sorted.count >> bits) return;
  const int row = sorted.rows[piece << bits];
  if (row == sorted.absent || row != sorted.rows[((piece + 1) << bits) - 1]) return;
  RowSum<T, kSize> sum;
  const int64_t element = GlobalThread() * kSize;
  sum.template AddItems<8>(sorted, level - 1, piece * kPiece, kPiece,
                           element - piece * sorted.width);
  Vector<Wide<T>, kSize>::Of([&](int i) {
    return sum.values[i];
  }).Store(static_cast<Wide<T>*>(sorted.pieces[level - 1]) + element);
}

}  // namespace jaxops::rows
