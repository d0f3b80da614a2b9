// A direction's recurrent weights, packed once for all steps, and their product with messages.
#pragma once

#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace jaxops::recurrence::JAXOPS_LEVEL {

using namespace jaxops::cpu::JAXOPS_LEVEL;

// Stored as [outputs / kPanel, inputs, kPanel], so that a product reads them in order.
template <typename Real>
class PackedWeights {
  static constexpr int kSize = kLanes<Real>, kPanel = 2 * kSize, kMostPanels = 4, kMostRows = 6;
  // Of the registers, three quarters hold sums.
  static constexpr int kSumRegisters = kLevel == cpu::Level::kAvx512 ? 24 : 12;
  // Blocks the sums, and keeps the weights in use within the first cache.
  static constexpr int kDepth = 128;

 public:
  static constexpr int kBlock = kMostPanels * kPanel;  // of outputs

  // `weights` is [outputs, inputs], from element `at` on.
  PackedWeights(const void* weights, DType dtype, int64_t at, int64_t outputs, int64_t inputs,
                const cpu::Threads& threads)
      : inputs_(inputs),
        outputs_(RoundUp(outputs, kBlock)),
        packed_(new Vector<Real>[outputs_ * inputs / kSize]) {
    cpu::PrepareToFill(packed_.get(), outputs_ * inputs * sizeof(Real));
    const int64_t panels = outputs_ / kPanel,
                  group = CeilDiv(cpu::kTaskBytes, kPanel * inputs * sizeof(Real));
    threads.ForEach(CeilDiv(panels, group), [&](int64_t task) {
      std::vector<Real> rows(kPanel * inputs);
      for (int64_t panel = task * group; panel < Min((task + 1) * group, panels); ++panel) {
        const int64_t first = Min(panel * kPanel, outputs),
                      count = Min<int64_t>(outputs - first, kPanel);
        ReadAs(rows.data(), weights, dtype, at + first * inputs, count * inputs);
        Real* to = reinterpret_cast<Real*>(packed_.get()) + panel * kPanel * inputs;
        for (int64_t k = 0; k < inputs; ++k) {
          for (int j = 0; j < kPanel; ++j) *to++ = j < count ? rows[j * inputs + k] : 0;
        }
      }
    });
  }

  int64_t padded_outputs() const { return outputs_; }

  // `messages` is [rows, inputs], and `products` [rows, padded_outputs()], of which it writes the
  // whole blocks in [begin, end). An element's sum has the same order however many rows there are.
  // Steps take turns `from_the_end`, to start with the weights that are still in the cache.
  void Multiply(const Real* messages, int rows, int64_t begin, int64_t end, bool from_the_end,
                Real* products) const {
    for (int64_t done = 0; begin + done < end; done += kBlock) {
      const int64_t column = from_the_end ? RoundUp(end, kBlock) - done - kBlock : begin + done;
      for (int64_t first = 0; first < inputs_; first += kDepth) {
        for (int row = 0, tiles = CeilDiv(rows, kMostRows); tiles > 0; --tiles) {
          const int count = (rows - row) / tiles;
          MultiplyRows<kMostRows>(count, messages + row * inputs_, first, column,
                                  products + row * outputs_);
          row += count;
        }
      }
    }
  }

 private:
  template <int kRows>
  void MultiplyRows(int rows, const Real* messages, int64_t first, int64_t column,
                    Real* products) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return MultiplyRows<kRows - 1>(rows, messages, first, column, products);
    }
    constexpr int kPanels = std::bit_floor<unsigned>(Min(kSumRegisters / (2 * kRows), kMostPanels));
    const int64_t end = Min(first + kDepth, inputs_), inputs = inputs_;
    for (int64_t at = column; at < column + kBlock; at += kPanels * kPanel) {
      const Vector<Real>* weights = packed_.get() + at * inputs / kSize;
      Vector<Real> sums[kRows * 2 * kPanels] = {};
      for (int64_t k = first; k < end; ++k) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * 2 * kPanels; ++i) {
          const int row = i / (2 * kPanels), v = i % (2 * kPanels);
          sums[i] += messages[row * inputs + k] * weights[(v / 2 * inputs + k) * 2 + v % 2];
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < kRows * 2 * kPanels; ++i) {
        Real* to = products + i / (2 * kPanels) * outputs_ + at + i % (2 * kPanels) * kSize;
        Store<kSize>(to, first == 0 ? sums[i] : sums[i] + Load<kSize>(to));
      }
    }
  }

  int64_t inputs_, outputs_;
  std::unique_ptr<Vector<Real>[]> packed_;
};

}  // namespace jaxops::recurrence::JAXOPS_LEVEL
