// A task runs some sequences of one direction through all their steps. If there are too few to go
// round, threads also share a step's units. Compiled once for each instruction set.
#include "recurrence/cpu/engine.h"

#include <algorithm>
#include <numeric>

#include "recurrence/cpu/steps.h"

namespace jaxops::recurrence {

using namespace JAXOPS_LEVEL;

namespace {

struct Sequence {
  int64_t number;  // in the batch
  int length;
};

// Every `parts`-th sequence from the longest on, so that parts are even and end from their back.
std::vector<Sequence> SequencesOf(const Sweep& sweep, int64_t model, int64_t part, int64_t parts) {
  std::vector<Sequence> all, own;
  for (int64_t b = 0; b < sweep.batch; ++b) {
    const int length = sweep.lengths ? sweep.lengths[model * sweep.batch + b] : sweep.time;
    all.push_back({b, std::clamp(length, 0, sweep.time)});
  }
  std::stable_sort(all.begin(), all.end(),
                   [](Sequence a, Sequence b) { return a.length > b.length; });
  for (int64_t i = part; i < sweep.batch; i += parts) own.push_back(all[i]);
  return own;
}

// How many units one of `threads` takes: whole blocks of the weights' rows, and whole vectors.
template <typename Real>
int64_t UnitsToShare(int64_t hidden, int rows_of_unit, int64_t message_size, int64_t threads) {
  constexpr int64_t kLeastProducts = 1 << 15;  // about 1 us, several times what a step's wait costs
  const int64_t parts = Clamp(hidden * rows_of_unit * message_size / kLeastProducts, 1, threads);
  constexpr int kBlock = PackedWeights<Real>::kBlock;
  return RoundUp(CeilDiv(hidden, parts), kBlock / std::gcd(kBlock, rows_of_unit));
}

template <typename Cell, typename Real>
void RunSequences(const Sweep& sweep, const PackedWeights<Real>& weights, int64_t layer,
                  const std::vector<Sequence>& sequences, const cpu::Threads& threads) {
  const int64_t hidden = sweep.hidden, model = layer / sweep.directions, count = sequences.size();
  const int64_t size = hidden * (sweep.backward ? Cell::kGates : 1),
                outputs = weights.padded_outputs();
  const bool is_reversed = (layer % sweep.directions == 1) != (sweep.reverse != sweep.backward);
  const auto locate = [&](const Sequence& sequence, int64_t time) {
    const int64_t step = sweep.time_major
                             ? (model * sweep.time + time) * sweep.batch + sequence.number
                             : (model * sweep.batch + sequence.number) * sweep.time + time;
    return (step * sweep.directions + layer % sweep.directions) * hidden;
  };
  const auto state_at = [&](int64_t i) {
    return (layer * sweep.batch + sequences[i].number) * hidden;
  };

  const int rows_of_unit = sweep.backward ? 1 : Cell::kGates;
  const int64_t share = UnitsToShare<Real>(hidden, rows_of_unit, count * size, threads.count);
  std::vector<Steps<Cell, Real>> parts;
  for (int64_t first = 0; first < hidden; first += share) {
    parts.emplace_back(sweep, layer, first, Min(share, hidden - first));
  }
  // A step reads one set of messages while it writes the other.
  cpu::SharedArray<Real> messages(2 * count * size), products(count * outputs), h(count * hidden),
      c(count * hidden);
  for (int64_t i = 0; i < count; ++i) {
    std::copy_n(static_cast<const Real*>(sweep.initial.h) + state_at(i), hidden, &h[i * hidden]);
    if (Cell::kStates == 2)
      std::copy_n(static_cast<const Real*>(sweep.initial.c) + state_at(i), hidden, &c[i * hidden]);
    if (!sweep.backward)
      ReadAs(&messages[i * size], sweep.first_message, sweep.dtype, state_at(i), hidden);
  }
  threads.InRounds(sequences[0].length, parts.size(), [&](int64_t step, int64_t part) {
    Steps<Cell, Real>& steps = parts[part];
    const int64_t active =
        PartitionPoint(0, count, [&](int64_t i) { return sequences[i].length > step; });
    Real *last = &messages[step % 2 * count * size],
         *next = &messages[(step + 1) % 2 * count * size];
    if (step > 0 || !sweep.backward) {
      weights.Multiply(last, active, steps.first() * rows_of_unit, steps.end() * rows_of_unit,
                       step % 2, &products[0]);
    }
    for (int64_t i = 0; i < active; ++i) {
      const int later = sequences[i].length - 1 - step;
      const bool is_cut = IsCut(sweep.CutsOf(layer * sweep.batch + sequences[i].number), later);
      steps.Run(locate(sequences[i], is_reversed ? later : step), is_cut, &products[i * outputs],
                &h[i * hidden], &c[i * hidden], next + i * size);
    }
  });
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t time = sequences[i].length; time < sweep.time; ++time)
      parts[0].Pad(locate(sequences[i], time));
    std::copy_n(&h[i * hidden], hidden, static_cast<Real*>(sweep.final.h) + state_at(i));
    if (Cell::kStates == 2)
      std::copy_n(&c[i * hidden], hidden, static_cast<Real*>(sweep.final.c) + state_at(i));
  }
}

template <typename Cell, typename Real>
void RunLayers(const Sweep& sweep, const cpu::Threads& given) {
  // About 50 us of products, and the most sequences whose messages and products stay in the cache.
  constexpr double kLeastProductsToShare = 1 << 21;
  constexpr int kMostSequences = 48, kFewSequences = 6;
  const int64_t layers = sweep.models * sweep.directions, hidden = sweep.hidden,
                gates = hidden * Cell::kGates;
  const double products = 1.0 * layers * sweep.batch * sweep.time * hidden * gates;
  const cpu::Threads threads = products < kLeastProductsToShare ? cpu::Threads() : given;
  const int64_t sharing = Max<int64_t>(CeilDiv(threads.count, layers), 1);
  // Each part reads all the weights at every step, so it should have several sequences for them.
  const int64_t parts = Min(RoundUp(CeilDiv(sweep.batch, kMostSequences), sharing),
                            CeilDiv(sweep.batch, hidden < 128 ? 1 : kFewSequences));
  const int64_t units = layers * sweep.batch * sweep.time * hidden * ByteWidth(sweep.dtype);
  cpu::PrepareToFill(sweep.messages, units * (sweep.backward ? Cell::kGates : 1));
  threads.ForEach(layers, [&](int64_t layer) {
    const PackedWeights<Real> weights(sweep.weights, sweep.dtype, layer * hidden * gates,
                                      sweep.backward ? hidden : gates,
                                      sweep.backward ? gates : hidden, threads);
    threads.ForEach(parts, [&](int64_t part) {
      RunSequences<Cell>(sweep, weights, layer,
                         SequencesOf(sweep, layer / sweep.directions, part, parts),
                         {Max<int64_t>(sharing / parts, 1), threads.schedule});
    });
  });
}

template <typename Real>
void RunCell(const Sweep& sweep, const cpu::Threads& threads) {
  if (sweep.cell == Cell::kLstm) return RunLayers<Lstm, Real>(sweep, threads);
  if (sweep.cell == Cell::kGru) return RunLayers<Gru, Real>(sweep, threads);
  RunLayers<Rnn, Real>(sweep, threads);
}

}  // namespace

template <>
Status RunAt<kLevel>(const Sweep& sweep, Workspace, const cpu::Threads& threads) {
  if (sweep.models == 0 || sweep.batch == 0) return Status::Ok();
  return DispatchFloat(sweep.dtype, [&]<typename T>(T) {
    RunCell<Wide<T>>(sweep, threads);
    return Status::Ok();
  });
}

}  // namespace jaxops::recurrence
