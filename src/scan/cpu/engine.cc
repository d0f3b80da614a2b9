// A task takes some channels through all their steps, in order. Compiled once for each instruction
// set.
#include "scan/cpu/engine.h"

#include <vector>

#include "cpu/planes.h"
#include "scan/numbers.h"

namespace jaxops::scan {

using namespace cpu::JAXOPS_LEVEL;

namespace {

// `kSize` neighbouring channels. `at` counts numbers, real or complex.
template <typename T, bool kIsComplex, int kSize>
struct Numbers {
  using Reals = Vector<Wide<T>, kSize>;
  using Type = std::conditional_t<kIsComplex, Complex<Reals>, Reals>;

  template <typename Stored = T>
  JAXOPS_INLINE static Type Read(const void* array, int64_t at) {
    const Stored* from = static_cast<const Stored*>(array);
    if constexpr (kIsComplex) {
      Reals planes[2];
      LoadPlanes<kSize>(from + 2 * at, planes);
      return {planes[0], planes[1]};
    } else {
      return Load<kSize>(from + at);
    }
  }

  // The same for all channels.
  template <typename Stored>
  JAXOPS_INLINE static Type ReadOne(const void* array, int64_t at) {
    const auto part = [&](int64_t i) {
      return Widen(static_cast<const Stored*>(array)[i]) - Reals{};
    };
    if constexpr (kIsComplex) {
      return {part(2 * at), part(2 * at + 1)};
    } else {
      return part(at);
    }
  }

  template <typename Stored = T>
  JAXOPS_INLINE static void Write(void* array, int64_t at, Type values) {
    Stored* to = static_cast<Stored*>(array);
    if constexpr (kIsComplex) {
      Reals planes[] = {values.re, values.im};
      StorePlanes<kSize>(to + 2 * at, planes);
    } else {
      Store<kSize>(to + at, values);
    }
  }
};

// Channels that go through time together, as columns of `kSize`.
template <typename T, bool kIsComplex, bool kIsTransposed, int kSize>
class Columns {
  using Of = Numbers<T, kIsComplex, kSize>;
  using Number = typename Of::Type;

  struct Column {
    Number state, initial, constant, recent_sum, sum;
    int64_t channel, at, factor_at;
  };

 public:
  explicit Columns(const Sweep& sweep) : sweep_(sweep) {}

  void Add(int64_t channel) {
    Column column = {
        .channel = channel, .at = sweep_.Locate(channel), .factor_at = sweep_.a.Locate(channel)};
    if (sweep_.initial) column.initial = Of::template Read<Wide<T>>(sweep_.initial, channel);
    if (sweep_.a.is_constant) column.constant = Factor<Wide<T>>(sweep_.a, column.factor_at);
    if (sweep_.start) column.state = Of::template Read<Wide<T>>(sweep_.start, channel);
    columns_.push_back(column);
  }

  // Through the steps from `begin` to `end`, which also are a block of the sum.
  void Advance(int64_t begin, int64_t end) {
    const Sweep sweep = sweep_;  // A copy, which no store can change.
    const int64_t stride = sweep.reverse ? -sweep.inner : sweep.inner;
    for (int64_t step = begin; step < end && !columns_.empty(); ++step) {
      const int64_t time = sweep.reverse ? sweep.time - 1 - step : step;
      for (Column& column : columns_) {
        const int64_t at = column.at + time * sweep.inner;
        const Number a = sweep.a.is_constant
                             ? column.constant
                             : Factor<T>(sweep.a, column.factor_at + time * sweep.a.time_stride);
        const Number output = Step<kIsTransposed>(a, Of::Read(sweep.inputs, at), column.state);
        Of::Write(sweep.outputs, at, output);
        if (!kIsTransposed || !sweep.states) continue;
        const Number gradient =
            output * (step + 1 < sweep.time ? Of::Read(sweep.states, at + stride) : column.initial);
        if (sweep.gradients) Of::Write(sweep.gradients, at, gradient);
        column.recent_sum = column.recent_sum + gradient;
      }
    }
    for (Column& column : columns_) {
      column.sum = column.sum + column.recent_sum, column.recent_sum = Number{};
    }
  }

  void Finish() const {
    for (const Column& column : columns_) {
      if (sweep_.final) Of::template Write<Wide<T>>(sweep_.final, column.channel, column.state);
      if (sweep_.summed_gradients) {
        Of::template Write<Wide<T>>(sweep_.summed_gradients, column.channel, column.sum);
      }
    }
  }

 private:
  template <typename Stored>
  JAXOPS_INLINE static Number Factor(const Factors& a, int64_t at) {
    return kSize > 1 && a.strides[0] == 0 ? Of::template ReadOne<Stored>(a.data, at)
                                          : Of::template Read<Stored>(a.data, at);
  }

  const Sweep& sweep_;
  std::vector<Column> columns_;
};

template <typename T, bool kIsComplex, bool kIsTransposed>
void RunChannels(const Sweep& sweep, int64_t first, int64_t end) {
  constexpr int kSize = kLanes<T>, kBlockedSteps = 256;
  Columns<T, kIsComplex, kIsTransposed, kSize> vectors(sweep);
  Columns<T, kIsComplex, kIsTransposed, 1> singles(sweep);
  const int64_t run = sweep.inner > 1 ? sweep.a.sizes[0] : 1;  // of neighbours in every array
  for (int64_t channel = first; channel < end;) {
    if (Min(run - channel % run, end - channel) >= kSize) {
      vectors.Add(channel), channel += kSize;
    } else {
      singles.Add(channel++);
    }
  }
  for (int64_t step = 0; step < sweep.time; step += kBlockedSteps) {
    vectors.Advance(step, Min(step + kBlockedSteps, sweep.time));
    singles.Advance(step, Min(step + kBlockedSteps, sweep.time));
  }
  vectors.Finish(), singles.Finish();
}

template <typename T, bool kIsComplex>
void RunAll(const Sweep& sweep, const cpu::Threads& threads) {
  // A piece has rows long enough to stream, or enough of them to hide a step's latency. Far more
  // would be too many streams for the cache.
  constexpr int64_t kMostInRow = 512, kLeastChannels = 4,
                    kNumberBytes = sizeof(T) * (1 + kIsComplex);
  const int64_t in_row = sweep.outer > 1 ? kMostInRow : kMostInRow / 4;
  const int64_t piece = sweep.inner > in_row ? in_row : RoundUp(kLeastChannels, sweep.inner);
  const int64_t task = piece * CeilDiv(cpu::kTaskBytes, piece * sweep.time * kNumberBytes);
  for (void* result : {sweep.outputs, sweep.gradients}) {
    if (result) cpu::PrepareToFill(result, sweep.channels() * sweep.time * kNumberBytes);
  }
  const auto run =
      sweep.is_transposed ? RunChannels<T, kIsComplex, true> : RunChannels<T, kIsComplex, false>;
  threads.ForEach(CeilDiv(sweep.channels(), task), [&](int64_t i) {
    const int64_t end = Min((i + 1) * task, sweep.channels());
    for (int64_t first = i * task; first < end; first += piece)
      run(sweep, first, Min(first + piece, end));
  });
}

}  // namespace

template <>
Status RunAt<kLevel>(const Sweep& sweep, Workspace, const cpu::Threads& threads) {
  return DispatchFloat(sweep.dtype, [&]<typename T>(T) {
    sweep.is_complex ? RunAll<Wide<T>, true>(sweep, threads) : RunAll<T, false>(sweep, threads);
    return Status::Ok();
  });
}

}  // namespace jaxops::scan
