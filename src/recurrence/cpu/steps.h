// One sequence's step in each pass: everything but the product. `at` counts units in the arrays
// that have a row for each step.
#pragma once

#include "cpu/planes.h"
#include "recurrence/cells.h"
#include "recurrence/contract.h"
#include "recurrence/cpu/activations.h"
#include "recurrence/cpu/weights.h"

namespace jaxops::recurrence::JAXOPS_LEVEL {

template <typename Cell, typename Real>
class Steps {
  static constexpr int kGates = Cell::kGates;

 public:
  // It serves `units` of them from `first` on. `layer` counts models and directions.
  Steps(const Sweep& sweep, int64_t layer, int64_t first, int64_t units)
      : sweep_(sweep),
        first_(first),
        units_(units),
        bias_(units * Cell::kBiases),
        inputs_(units * kGates),
        slopes_(units * kGates),
        links_(units * 2) {
    for (int i = 0; i < kOptions; ++i) options_[i] = sweep.Option(i);
    // A plane for each bias, so that no step need pick them apart.
    const Real* bias = static_cast<const Real*>(sweep.bias);
    for (int64_t i = 0; bias && i < units * Cell::kBiases; ++i) {
      bias_[i % Cell::kBiases * units + i / Cell::kBiases] =
          bias[(layer * sweep.hidden + first) * Cell::kBiases + i];
    }
  }

  int64_t first() const { return first_; }
  int64_t end() const { return first_ + units_; }

  // Its arguments point to the sequence's first unit. It leaves the message as stored, rounded.
  void Run(int64_t at, bool is_cut, Real* product, Real* h, Real* c, Real* message) {
    const DType dtype = sweep_.dtype;
    const int64_t size = sweep_.backward ? kGates : 1;
    at += first_, product += first_ * kGates / size, h += first_, c += first_,
        message += first_ * size;
    if (is_cut) {
      std::fill_n(product, units_ * kGates / size, Real{});
      for (Real* state : {h, c}) std::fill_n(state, units_, Real{});
    }
    if (sweep_.backward) {
      ReadAs(inputs_.data(), sweep_.inputs, dtype, at, units_);
      ReadAs(slopes_.data(), sweep_.slopes, dtype, at * kGates, units_ * kGates);
      if (Cell::kHasLinks) ReadAs(links_.data(), sweep_.links, dtype, at * 2, units_ * 2);
      for (Real* values : {inputs_.data(), product, h}) ClearPadding(values, 1);
      Backward(units_, inputs_.data(), product, slopes_.data(), links_.data(), h, c, message);
      if (Cell::kHasInputGradients)
        WriteAs(sweep_.input_gradients, dtype, at * kGates, slopes_.data(), units_ * kGates);
    } else {
      ReadAs(inputs_.data(), sweep_.inputs, dtype, at * kGates, units_ * kGates);
      for (Real* values : {inputs_.data(), product}) ClearPadding(values, kGates);
      Forward(product, h, c);
      std::copy_n(h, units_, message);
      if (sweep_.slopes)
        WriteAs(sweep_.slopes, dtype, at * kGates, slopes_.data(), units_ * kGates);
      if (sweep_.links) WriteAs(sweep_.links, dtype, at * 2, links_.data(), units_ * 2);
    }
    WriteAs(sweep_.messages, dtype, at * size, message, units_ * size);
    if (ByteWidth(dtype) < sizeof(Real))
      ReadAs(message, sweep_.messages, dtype, at * size, units_ * size);
  }

  // Zeroes what a step of padding would have written, for all units.
  void Pad(int64_t at) const {
    const auto clear = [&](void* array, int64_t size) {
      const int64_t bytes = size * ByteWidth(sweep_.dtype);
      if (array) std::memset(static_cast<char*>(array) + at * bytes, 0, sweep_.hidden * bytes);
    };
    clear(sweep_.messages, sweep_.backward ? kGates : 1);
    clear(sweep_.backward ? sweep_.input_gradients : sweep_.slopes, kGates);
    if (!sweep_.backward) clear(sweep_.links, 2);
  }

 private:
  void ClearPadding(Real* values, int of_a_unit) const {
    const int64_t real_units = Clamp(sweep_.units - first_, 0, units_);
    std::fill(values + real_units * of_a_unit, values + units_ * of_a_unit, Real{});
  }

  void Forward(const Real* product, Real* h, Real* c) {
    constexpr int kLeast = Min(kLanes<Real>, kUnitAlignment);
    int64_t unit = 0;
    for (; unit + kLanes<Real> <= units_; unit += kLanes<Real>)
      Forward<kLanes<Real>>(unit, product, h, c);
    if (kLeast < kLanes<Real> && unit < units_) Forward<kLeast>(unit, product, h, c);
  }

  template <int kSize>
  JAXOPS_INLINE void Forward(int64_t unit, const Real* product, Real* h, Real* c) {
    using Reals = Vector<Real, kSize>;
    using F = Activations<Real, kSize>;
    Reals options[kOptions], inputs[kGates], products[kGates], gates[Cell::kBiases];
#pragma GCC unroll 4
    for (int i = 0; i < kOptions; ++i) options[i] = F::Constant(options_[i]);
    LoadPlanes<kSize>(&inputs_[unit * kGates], inputs);
    LoadPlanes<kSize>(product + unit * kGates, products);
#pragma GCC unroll 4
    for (int i = 0; i < Cell::kBiases; ++i) {
      gates[i] = Load<kSize>(&bias_[i * units_ + unit]);
      if (i < kGates) gates[i] += inputs[i];
    }
    const Reals old[] = {Load<kSize>(h + unit), Load<kSize>(c + unit)};
    Reals next[2] = {}, slopes[kGates], links[2] = {};
    Cell::Forward(F{}, options, old, gates, products, next, slopes, links);
    Store<kSize>(h + unit, next[0]), Store<kSize>(c + unit, next[1]);
    if (!sweep_.slopes) return;
    StorePlanes<kSize>(&slopes_[unit * kGates], slopes);
    StorePlanes<kSize>(&links_[unit * 2], links);
  }

  struct Scalars {
    static Real Constant(Real value) { return value; }
  };

  // A GRU's slopes become the gradients of its inputs.
  __attribute__((noinline)) static void Backward(int64_t hidden, const Real* __restrict dy,
                                                 const Real* __restrict product,
                                                 Real* __restrict slopes,
                                                 const Real* __restrict links, Real* __restrict h,
                                                 Real* __restrict c, Real* __restrict message) {
    for (int64_t unit = 0; unit < hidden; ++unit) {
      const Real later[] = {(h[unit] + dy[unit]) + product[unit], c[unit]};
      Real earlier[2] = {}, d_input[kGates], d_product[kGates];
      Cell::Backward(Scalars{}, slopes + unit * kGates, links + unit * 2, later, earlier, d_input,
                     d_product);
      h[unit] = earlier[0], c[unit] = earlier[1];
#pragma GCC unroll 4
      for (int i = 0; i < kGates; ++i) {
        message[unit * kGates + i] = d_product[i];
        if constexpr (Cell::kHasInputGradients) slopes[unit * kGates + i] = d_input[i];
      }
    }
  }

  const Sweep& sweep_;
  const int64_t first_, units_;
  Real options_[kOptions];
  std::vector<Real> bias_, inputs_, slopes_, links_;
};

}  // namespace jaxops::recurrence::JAXOPS_LEVEL
