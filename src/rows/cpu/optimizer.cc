// A row-sparse optimizer's step. Compiled once for each instruction set.
#include "rows/cpu/reducer.h"
#include "rows/optimizer_rules.h"
#include "rows/random_rounding.h"

namespace jaxops::rows {

using namespace JAXOPS_LEVEL;

// Turns the gradient into the change. With a constant rule the compiler vectorises it.
template <Rule kRule, typename Real>
static void Changes(const Settings<Real> settings, int64_t width, Real* __restrict gradient,
                    Real* __restrict means, Real* __restrict squares, Real row_square) {
  for (int64_t i = 0; i < width; ++i) {
    Real unused = 0;
    gradient[i] = Change(kRule, settings, gradient[i] * settings.scale,
                         kRule == Rule::kAdam ? means[i] : unused,
                         kRule == Rule::kAdam || kRule == Rule::kAdagrad ? squares[i] : row_square);
  }
}

template <typename T>
static void UpdateRow(const StepArgs& args, int64_t row, int64_t place, Wide<T>* gradient) {
  using Real = Wide<T>;
  using enum Rule;
  const auto& settings = *static_cast<const Settings<Real>*>(args.settings);
  const int64_t width = args.width, at = row * width;
  Real *means = static_cast<Real*>(args.means), *squares = static_cast<Real*>(args.squares);
  if (args.rule == kSquareNorm || args.rule == kRowwiseAdagrad) {
    double norm = 0;
    ForVectors<T>(width, [&](int64_t i, auto n) {
      const auto scaled = Load<n>(gradient + i) * settings.scale;
      norm += SumLanes(scaled * scaled);
    });
    if (args.rule == kSquareNorm) return void(squares[place] = norm);
    Changes<kRowwiseAdagrad, Real>(settings, width, gradient, nullptr, nullptr,
                                   squares[row] += norm / width);
  }
  if (args.rule == kSgd) Changes<kSgd, Real>(settings, width, gradient, nullptr, nullptr, 0);
  if (args.rule == kAdagrad)
    Changes<kAdagrad, Real>(settings, width, gradient, nullptr, squares + at, 0);
  if (args.rule == kAdam)
    Changes<kAdam, Real>(settings, width, gradient, means + at, squares + at, 0);
  T* table = static_cast<T*>(args.table) + at;
  Real* values = gradient;
  const Real* decay = static_cast<const Real*>(args.decay);
  ForVectors<T>(width, [&](int64_t i, auto n) {
    const auto old = Load<n>(table + i), change = Load<n>(gradient + i);
    Store<n>(values + i, old - (decay ? change + *decay * old : change));
  });
  if constexpr (sizeof(T) == 2) {
    if (args.noise_origin) {
      constexpr DType kDType = std::is_same_v<T, Half> ? DType::kFloat16 : DType::kBFloat16;
      const RandomRounding<kDType> at_random(*args.noise_origin, row);
      for (int i = 0; i < width; ++i) values[i] = at_random(values[i], i);
    }
  }
  Convert(table, values, width);
}

template <typename T>
static void PrefetchState(const StepArgs& args, int64_t row) {
  const int64_t at = row * args.width, columns = Min<int64_t>(args.width, 256);
  if (args.table) PrefetchRow(static_cast<T*>(args.table) + at, columns);
  if (args.means) PrefetchRow(static_cast<Wide<T>*>(args.means) + at, columns);
  if (args.means || args.rule == Rule::kAdagrad)
    PrefetchRow(static_cast<Wide<T>*>(args.squares) + at, columns);
}

template <>
Status RunAt<kLevel>(const StepArgs& args, Workspace workspace, const cpu::Threads& threads) {
  MapArgs sum = {.shape = {.entries = args.entries, .heads = 1, .width = args.width},
                 .source = args.source,
                 .x = args.x,
                 .weights = args.weights};
  sum.source.row_size = args.width;
  Grouping grouping;
  JAXOPS_TRY(
      GroupByTarget(args.entries, sum.source, args.target, {}, workspace, threads, grouping));
  const int64_t size = CeilDiv(cpu::kTaskBytes, 2 * args.width * ByteWidth(args.dtype) + 32);
  return DispatchFloat(args.dtype, [&]<typename T>(T) {
    threads.ForEach(CeilDiv(grouping.places, size), [&](int64_t task) {
      const int64_t first_row = grouping.RowAtStep(task * size, false);
      const int64_t end_row = grouping.RowAtStep((task + 1) * size, false);
      Reducer<T, Mode::kSum> reducer(sum, grouping, {args.width}, grouping.FirstPlace(end_row));
      ForEachRun(grouping, first_row, end_row, false, [&](int64_t row, int64_t begin, int64_t end) {
        if (end < grouping.places) PrefetchState<T>(args, grouping.targets[end]);
        reducer.Reduce(row, begin, end);
        UpdateRow<T>(args, row, begin, reducer.values());
      });
    });
    return Status::Ok();
  });
}

}  // namespace jaxops::rows
