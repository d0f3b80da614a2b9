// The grid path: the whole loop over time in one cooperative launch, with the weights on chip.
//
// In a turn, which is one step of one tile, the warps multiply their splits of the message, and
// then each thread adds up the splits and runs the cell of one unit of one sequence.
#pragma once

#include "recurrence/cuda/grid_messages.cuh"
#include "recurrence/cuda/grid_pairs.cuh"
#include "recurrence/cuda/grid_weights.cuh"
#include "recurrence/cuda/partial_sums.cuh"
#include "recurrence/cuda/runner.cuh"

namespace jaxops::recurrence {

template <typename Pass, bool kIsPaired>
class GridLoop {
  using Shape = GridShape<Pass, kIsPaired>;
  using Real = typename Pass::Real;
  using Message = typename Pass::Message;

  struct Tile {
    Runner<Pass> runner;
    int source_sequence;  // whose messages this thread multiplies
    Cursor source;
  };

 public:
  __device__ GridLoop(const Sweep& sweep, const Plan& plan, const Group& group)
      : sweep_(sweep),
        plan_(plan),
        group_(group),
        share_(plan, kIsPaired),
        weights_(sweep, plan, group, share_),
        pass_(sweep, plan, {group.layer, Unit()}),
        partials_(plan.units, share_.split, share_.first_unit, Unit() - group.first_unit,
                  Min(Sequence(), plan.sequences - 1)),
        has_cells_(__any_sync(cuda::kAllLanes, Sequence() < plan.sequences)),
        reader_(sweep, plan, share_),
        writer_(plan),
        inbox_(plan, Unit() - group.first_unit, Min(Sequence(), plan.sequences - 1)) {}

  __device__ void Run(int tiles) { tiles == 1 ? RunOneTile() : RunTwoTiles(); }

 private:
  // Of this thread's cell.
  __device__ int Unit() const { return group_.first_unit + threadIdx.x % plan_.units; }
  __device__ int Sequence() const { return threadIdx.x / plan_.units; }

  __device__ Tile Start(int tile) const {
    const int source = tile * plan_.sequences + Line();
    const bool reads = share_.has_work && Line() < plan_.sequences;
    return {Runner<Pass>(sweep_, plan_, group_, pass_, tile, Sequence(), Unit()), source,
            reads ? group_.Start(source) : Cursor{}};
  }

  // The message takes a while to arrive, so all other work comes before the first poll.
  __device__ void RunOneTile() {
    Tile tile = Start(0);
    const int steps = group_.Steps(plan_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Request(tile, step);
      Multiply(step & 1);
      RunCells(tile, step & 1, step / 2);
      // A poll that comes too early slows the writes that it waits for, so idle warps are held
      // back.
      __syncthreads();
      MoveOn(tile);
    }
    tile.runner.Finish();
  }

  // One tile's message is read while the other's cells run. A tile loads its next inputs along with
  // its message, since a poll waits for all loads that are open.
  __device__ void RunTwoTiles() {
    Tile first = Start(0), second = Start(1);
    const int steps = group_.Steps(plan_);
    Request(first, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Multiply(0);
      if (step > 0) MoveOn(second);
      Request(second, step);
      RunCells(first, 0, step);
      Multiply(1);
      MoveOn(first);
      Request(first, step + 1);
      RunCells(second, 1, step);
    }
    first.runner.Finish();
    second.runner.Finish();
  }

  __device__ void Request(Tile& tile, int step) {
    reader_.Request(group_.Received<Message>(tile.source_sequence, step, tile.source), step == 0);
    tile.source = group_.After(tile.source);
  }

  // Turns alternate between two buffers of partial sums, so one barrier a turn is enough.
  __device__ void Multiply(int buffer) {
    if (!share_.has_work) return;
    typename GridWeights<Pass, kIsPaired>::Sums sums;
    reader_.Await();
    weights_.Multiply(reader_, sums);
    Real values[Shape::kRows][4];
    sums.Finish(values);
    if constexpr (kIsPaired) inbox_.Send(buffer, values[1]);
    partials_.Write(buffer * plan_.other_sums, values);
  }

  __device__ void RunCells(Tile& tile, int buffer, int use) const {
    __syncthreads();
    if constexpr (kIsPaired) inbox_.Await(buffer, use);
    if (!has_cells_) return;
    Real product[Pass::kRows];
    partials_.Read(buffer * plan_.other_sums, plan_.splits, product);
    if constexpr (kIsPaired) product[0] += inbox_.Sum(buffer);
    const auto outputs = tile.runner.Step(product);
    writer_.Write(outputs.message, tile.runner.active(),
                  At<Message>(sweep_.messages, tile.runner.at()));
    if (tile.runner.active()) pass_.Store(sweep_, tile.runner.at(), outputs);
  }

  // The fill may have left the cache, and a poll must not wait for memory.
  __device__ void MoveOn(Tile& tile) const {
    tile.runner.MoveOn([&](int64_t later) { cuda::Prefetch(At<Message>(sweep_.messages, later)); });
  }

  const Sweep& sweep_;
  const Plan& plan_;
  const Group& group_;
  WarpShare share_;
  GridWeights<Pass, kIsPaired> weights_;
  Pass pass_;
  PartialSums<Real, Pass::kRows> partials_;
  bool has_cells_;
  MessageReader<Pass, Shape> reader_;
  MessageWriter<Message> writer_;
  std::conditional_t<kIsPaired, PairInbox, NoInbox> inbox_;
};

}  // namespace jaxops::recurrence
