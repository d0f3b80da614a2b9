// The forward pass on a cluster, with all weights in registers.
//
// Two warps share 8 units. Each multiplies half of h, and then they trade partial sums so that each
// has four of a tile's sequences, a cell to a thread. They send their part of the next h to every
// block, so a step needs no barrier across the block.
#pragma once

#include "recurrence/cuda/mailboxes.cuh"
#include "recurrence/cuda/runner.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

template <typename Pass, ClusterKind kKind>
class ClusterForward {
  using T = typename Pass::T;
  using Real = typename Pass::Real;
  using Math = typename Pass::Math;
  static constexpr int kStateBytes = StateBytes(kKind);
  static constexpr int kUnits = 8, kSequences = kTileSequences / 2;  // of a warp
  static constexpr int kChunks = kStateBytes / kChunkBytes / 2;      // of a warp
  static constexpr int kFragments = (Pass::kRows + 1) / 2;           // of a chunk: two gates each
  static constexpr int kVectorUnits = sizeof(uint4) / sizeof(T);
  static constexpr int kLineBytes = kTileSequences * sizeof(uint4);
  // The most that a warp needs, to send its vectors to all blocks.
  static constexpr int kSendRounds =
      kMaxClusterBlocks * kSequences * kUnits / kVectorUnits / cuda::kWarpSize;
  static constexpr int kTiles = Tiles(kKind);
  // In float32, pairs make some small layers a tenth slower.
  static constexpr bool kStepsInPairs = sizeof(T) == 2;
  using Boxes = Mailboxes<kTiles, kStateBytes * kTileSequences, 0>;
  using Gates = cuda::Vector<Real, 2 * kFragments>;
  static constexpr int kTradeBytes = kThreads * sizeof(Gates);
  static constexpr int kOutbox = Boxes::kBytes + Boxes::kBoxes * kTradeBytes;

 public:
  static constexpr int kSharedBytes = kOutbox + kThreads * sizeof(T);

  __device__ ClusterForward(const Sweep& sweep, const Plan& plan, const Group& group)
      : pair_(cuda::Warp() / 2),
        // So the four warps of either half are on the four schedulers.
        half_((cuda::Warp() ^ cuda::Warp() / 4) % 2),
        unit_(group.first_unit + pair_ * kUnits + Line()),
        pass_(sweep, plan, {group.layer, unit_, half_ * kSequences + Quarter()}),
        boxes_(Boxes::kBytes, MessageBytes<Pass>(sweep) * (Sent(plan, 0) + Sent(plan, 1))),
        // The sequences that this warp keeps are the even columns of its product.
        source_(
            Place(half_ * kChunks * 4 + Quarter(), (Line() % 2 ^ half_) * kSequences + Line() / 2)),
        given_(Boxes::kBytes + threadIdx.x * sizeof(Gates)),
        taken_(Boxes::kBytes + (threadIdx.x ^ cuda::kWarpSize) * sizeof(Gates)),
        own_(WarpOutbox() + (Quarter() * kUnits + Line()) * sizeof(T)) {
    // The lanes share out the sending of the warp's vectors to all blocks.
    const int sequences = Max(Sent(plan, half_), 1), vectors = sequences * kUnits / kVectorUnits;
    const int lane = threadIdx.x % cuda::kWarpSize;
    const int sequence = lane % sequences, unit = lane % vectors / sequences * kVectorUnits;
    collected_ = cuda::SharedPlace(WarpOutbox() + (sequence * kUnits + unit) * sizeof(T));
    destination_ = cuda::SharedPlace(
        Place((unit_ - Line() + unit) / kVectorUnits, half_ * kSequences + sequence));
    first_rank_ = cuda::Pinned(lane / vectors);
    ranks_at_once_ = cuda::Pinned(cuda::kWarpSize / vectors);
    blocks_ = plan.blocks;
    has_cells_ = half_ * kSequences < plan.sequences;

#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto load = [&](int gate) {
        return LoadWeights<Pass>(sweep, group.layer, unit_, gate,
                                 ChunkOffset(half_ * kChunks + chunk));
      };
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        weights_[chunk][i] = Fragment::OfRows(load(2 * i), load(2 * i + 1));
      }
    }
  }

  __device__ void Run(const Sweep& sweep, const Plan& plan, const Group& group) {
    if (pair_ * kUnits < Min(plan.units, sweep.hidden - group.first_unit)) {
      const auto start = [&](int tile) {
        Runner<Pass> runner(sweep, plan, group, pass_, tile, half_ * kSequences + Quarter(), unit_);
        if (has_cells_) Send(tile, 0, T(runner.h()));
        return runner;
      };
      boxes_.template RunTiles<kStepsInPairs>(plan, group, start,
                                              [&](auto&&... arguments) { Turn(arguments...); });
    }
    cuda::SyncCluster();
  }

 private:
  // How many of its sequences a warp sends. Four fill a 64-byte packet, which is quicker than two
  // vectors alone. Sequences that have ended are sent too, so a barrier's count never changes.
  __device__ static int Sent(const Plan& plan, int half) {
    const int sequences = plan.sequences - half * kSequences;
    return sequences > 1 ? kSequences : Max(sequences, 0);
  }

  __device__ static int WarpOutbox() {
    return kOutbox + threadIdx.x / cuda::kWarpSize * cuda::kWarpSize * sizeof(T);
  }

  // In a box, a line holds one vector of each sequence. Its order differs among the four vectors
  // of a chunk, so that they are read from different banks.
  __device__ static int Place(int vector, int sequence) {
    return vector * kLineBytes + (sequence ^ vector % 4) * sizeof(uint4);
  }

  __device__ void Turn(int tile, unsigned step, Runner<Pass>& runner) {
    boxes_.Await(tile, step);
    typename Math::template Sums<kFragments, Chains(kKind) / kFragments> sums;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int offset = Boxes::Offset(tile, step) + chunk * 4 * kLineBytes;
      sums.Add(chunk, weights_[chunk], source_.template Load<uint4>(offset));
    }
    Real halves[kFragments][4];
    sums.Finish(halves);
    const auto half = [&](int gate, int column) { return halves[gate / 2][gate % 2 * 2 + column]; };
    const int trade = Boxes::Box(tile, step) * kTradeBytes;
    given_.Store(trade, Gates::Of([&](int gate) { return half(gate, 1); }));
    cuda::SyncWarps<2>(1 + pair_);
    if (!has_cells_) return;

    const auto taken = taken_.template Load<Gates>(trade);
    Real product[Pass::kRows];
#pragma unroll
    for (int gate = 0; gate < Pass::kRows; ++gate) product[gate] = half(gate, 0) + taken[gate];
    const auto outputs = runner.Step(product);
    Send(tile, step + 1, outputs.message[0]);
    runner.StoreAndMoveOn(outputs);
  }

  __device__ void Send(int tile, unsigned step, T h) const {
    __syncwarp();
    own_.Store(0, Pass::One::Filled(Math::Round(h)));
    __syncwarp();
    const auto vector = collected_.template Load<uint4>();
    const auto send_to = [&](int rank) { boxes_.Send(tile, step, rank, destination_, vector); };
    // Two rounds are quicker without a loop. With more, skipping the unused ones is slower.
    if constexpr (kSendRounds == 2) {
      if (first_rank_ < blocks_) send_to(first_rank_);
      if (first_rank_ + ranks_at_once_ < blocks_) send_to(first_rank_ + ranks_at_once_);
    } else {
#pragma unroll 1
      for (int rank = first_rank_; rank < blocks_; rank += ranks_at_once_) send_to(rank);
    }
    boxes_.Expect(tile, step);
  }

  int pair_, half_, unit_;
  Pass pass_;
  Boxes boxes_;
  cuda::SharedPlace source_, given_, taken_, own_, collected_, destination_;
  int first_rank_, ranks_at_once_, blocks_;
  bool has_cells_;
  Fragment weights_[kChunks][kFragments];
};

}  // namespace jaxops::recurrence
