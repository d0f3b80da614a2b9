// The forward pass on a cluster, with all weights in registers.
//
// A warp owns 4 units. Their gates are the 16 rows of one product over all of h, so a step needs
// no barrier within the block: each warp waits for h, and sends its part of the next h to every
// block. Cells with fewer than four gates leave rows empty.
#pragma once

#include "recurrence/cuda/mailboxes.cuh"
#include "recurrence/cuda/runner.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

template <typename Pass>
class ClusterForward {
  using T = typename Pass::T;
  using Real = typename Pass::Real;
  using Math = typename Pass::Math;
  static constexpr int kUnits = 4;
  static constexpr int kChunks = kMaxClusterStateBytes / kChunkBytes;
  static constexpr int kBurst = 4;  // chunks between two branches
  // A piece is a warp's units of one sequence.
  static constexpr int kPieceBytes = kUnits * sizeof(T), kPieces = sizeof(uint4) / kPieceBytes;
  static constexpr int kLineBytes = kTileSequences * sizeof(uint4);
  using Boxes = Mailboxes<kMaxClusterStateBytes * kTileSequences, 0>;

 public:
  static constexpr int kSharedBytes = Boxes::kBytes + kThreads * sizeof(T);

  __device__ ClusterForward(const Sweep& sweep, const Plan& plan, const Group& group)
      : first_unit_(group.first_unit + cuda::Warp() * kUnits),
        bursts_(cuda::Uniform<int>(CeilDiv(MessageBytes<Pass>(sweep), kBurst * kChunkBytes))),
        blocks_(cuda::Uniform(plan.blocks)),
        is_reading_(Line() < plan.sequences),
        vectors_(CeilDiv(plan.sequences, kPieces)),
        first_rank_(cuda::Pinned(Lane() < cuda::kWarpSize / vectors_ * vectors_ ? Lane() / vectors_ : blocks_)),
        ranks_at_once_(cuda::Pinned(cuda::kWarpSize / vectors_)),
        pass_(sweep, group.At(group.layer, Min(Unit(), sweep.hidden - 1))),
        boxes_(Boxes::kBytes, sweep.hidden / kUnits * vectors_ * sizeof(uint4)),
        sources_{cuda::SharedPlace(Place(Quarter() * kPieces * kUnits, Line())),
                 cuda::SharedPlace(Place((Quarter() * kPieces + 1) * kUnits, Line()))},
        own_(Outbox() + Sequence() * kPieceBytes + Line() % kUnits * sizeof(T)),
        collected_(Outbox() + Lane() % vectors_ * sizeof(uint4)),
        destination_(Place(first_unit_, Lane() % vectors_ * kPieces)) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto load = [&](int gate) {
        return LoadWeights<Pass>(sweep, group.layer, Unit(), gate, ChunkOffset(chunk));
      };
      weights_[chunk][0] = Fragment::OfRows(load(IsUpper()), load(2 + IsUpper()));
    }
  }

  __device__ void Run(const Sweep& sweep, const Plan& plan, const Group& group) {
    const int steps = group.Steps(plan);
    const bool has_two_tiles = cuda::Uniform(plan.tiles) == 2;
    if (first_unit_ < Min(group.first_unit + plan.units, sweep.hidden)) {
      Runner<Pass> first(sweep, plan, group, pass_, 0, Sequence(), Unit());
      Runner<Pass> second(sweep, plan, group, pass_, 1, Sequence(), Unit());
      Send(0, 0, T(first.h()));
      if (has_two_tiles) Send(1, 0, T(second.h()));
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        Turn(0, step, first);
        if (has_two_tiles) Turn(1, step, second);
      }
      first.Finish();
      second.Finish();
      boxes_.AwaitAll(plan.tiles, steps);
    }
    cuda::SyncCluster();
  }

 private:
  __device__ static int Lane() { return threadIdx.x % cuda::kWarpSize; }
  // Rows 4g to 4g + 3 are gate g, so the upper half of the warp sums gates 1 and 3.
  __device__ static bool IsUpper() { return Line() >= kUnits; }
  // Of this thread's cell.
  __device__ static int Sequence() { return 2 * Quarter() + IsUpper(); }
  __device__ int Unit() const { return first_unit_ + Line() % kUnits; }

  __device__ static int Outbox() {
    return Boxes::kBytes + threadIdx.x / cuda::kWarpSize * cuda::kWarpSize * sizeof(T);
  }

  // Of a piece, in a box. A line holds 16 bytes of each sequence, a warp's pieces side by side, and
  // is shuffled so that the four quarters of a chunk are read from different banks.
  __device__ static int Place(int unit, int sequence) {
    const int piece = unit / kUnits, line = piece / kPieces;
    const int offset = (piece % kPieces * kTileSequences + sequence) * kPieceBytes;
    return line * kLineBytes + (offset ^ line % 4 * 32);
  }

  __device__ void Turn(int tile, int step, Runner<Pass>& runner) {
    boxes_.Await(tile, step);
    Real sums[1][4];
    Multiply(Boxes::Offset(tile, step), sums);
    // A lane has two gates of two sequences. It trades one sequence for the other two gates.
    Real product[4];
#pragma unroll
    for (int gate = 0; gate < Pass::kRows; gate += 2) {
      const Real even = sums[0][gate], odd = sums[0][gate + 1];
      const Real traded = __shfl_xor_sync(cuda::kAllLanes, is_upper_ ? even : odd, 16);
      product[gate] = is_upper_ ? traded : even;
      product[gate + 1] = is_upper_ ? odd : traded;
    }
    const auto outputs = runner.Step(product);
    Send(tile, step + 1, outputs.message[0]);
    runner.Advance(outputs);
  }

  // Each burst of h is read while the one before is multiplied.
  __device__ void Multiply(int box, Real (&product)[1][4]) {
    typename Math::template Sums<1, 4> sums;
    ReadBurst(is_reading_, box, 0);
#pragma unroll
    for (int burst = 0; burst < kChunks / kBurst; ++burst) {
      const bool is_last = burst + 1 == kChunks / kBurst || burst + 1 == bursts_;
      if (burst + 1 < kChunks / kBurst) ReadBurst(is_reading_ && !is_last, box, burst + 1);
#pragma unroll
      for (int i = 0; i < kBurst; ++i) sums.Add(i, weights_[burst * kBurst + i], h_[burst % 2][i]);
      if (is_last) break;
    }
    sums.Finish(product);
  }

  __device__ void ReadBurst(bool is_wanted, int box, int burst) {
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const int offset = box + (burst * kBurst + i) * 4 * kLineBytes;
      uint4& h = h_[burst % 2][i];
      if constexpr (kPieces == 1) {
        sources_[0].LoadIf(is_wanted, offset, h.x, h.y, h.z, h.w);
      } else {
        sources_[0].LoadIf(is_wanted, offset, h.x, h.y);
        sources_[1].LoadIf(is_wanted, offset, h.z, h.w);
      }
    }
  }

  // Sequences that have ended send too, so that a barrier always waits for the same bytes.
  __device__ void Send(int tile, int step, T h) const {
    __syncwarp();
    own_.Store(0, Pass::One::Filled(Math::Round(h)));
    __syncwarp();
    const auto vector = collected_.template Load<uint4>();
#pragma unroll 1
    for (int rank = first_rank_; rank < blocks_; rank += ranks_at_once_) {
      boxes_.Send(tile, step, rank, destination_, vector);
    }
    boxes_.Expect(tile, step);
  }

  int first_unit_, bursts_, blocks_;
  bool is_reading_, is_upper_ = cuda::Pinned<int>(IsUpper());
  // The lanes share out the sending of the warp's vectors to all blocks.
  int vectors_, first_rank_, ranks_at_once_;
  Pass pass_;
  Boxes boxes_;
  cuda::SharedPlace sources_[2], own_, collected_, destination_;
  Fragment weights_[kChunks][1];
  uint4 h_[2][kBurst] = {};
};

}  // namespace jaxops::recurrence
