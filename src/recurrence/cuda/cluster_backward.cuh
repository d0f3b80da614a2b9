// The backward pass on a cluster, with all weights in registers.
//
// Sending every block all gate gradients would take four times the forward pass's traffic, and
// that traffic bounds a step. So a block multiplies only its own units' gate gradients, and sends
// each other block a partial sum of that block's dh. The owner adds those in a fixed order.
#pragma once

#include "recurrence/cuda/mailboxes.cuh"
#include "recurrence/cuda/runner.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

template <typename Pass, ClusterKind kKind>
class ClusterBackward {
  using Real = typename Pass::Real;
  using Math = typename Pass::Math;
  using Message = typename Pass::Message;
  // Of the block's own gate gradients, for one sequence.
  static constexpr int kChunks = kMaxClusterUnits * sizeof(Message) / kChunkBytes;
  // An odd number of chunks spreads the sequences over the banks.
  static constexpr int kPitch = (kChunks | 1) * kChunkBytes;
  static constexpr int kGradientsBytes = kTileSequences * kPitch;
  // A slab is 16 units of dh. A warp computes up to this many.
  static constexpr int kSlabs = StateBytes(kKind) / sizeof(typename Pass::T) / kWarpUnits / kWarps;
  // Slabs that are summed side by side, to hide the latency of mma.
  static constexpr int kBurst = Min(kSlabs, 2);
  // A box has a partial sum from each block for each thread. A warp's threads have one slab of two
  // sequences, in the order that mma yields them.
  static constexpr int kPartialsBytes = kThreads * sizeof(Real);
  using Boxes = Mailboxes<Tiles(kKind), kMaxClusterBlocks * kPartialsBytes, 1>;

 public:
  static constexpr int kSharedBytes = Boxes::kBytes + Boxes::kBoxes * kGradientsBytes;

  __device__ ClusterBackward(const Sweep& sweep, const Plan& plan, const Group& group)
      : slabs_a_block_(plan.units / kWarpUnits),
        blocks_(cuda::Pinned(plan.blocks)),
        has_cells_(__any_sync(cuda::kAllLanes, Sequence() < plan.sequences)),
        pass_(sweep, plan, {group.layer, group.first_unit + UnitInBlock(), Sequence()}),
        boxes_(kSharedBytes, plan.blocks * OwnSlabs(sweep, group) * CeilDiv(plan.sequences, 2) *
                                 cuda::kWarpSize * sizeof(Real)),
        partials_(threadIdx.x * sizeof(Real)),
        own_(Boxes::kBytes + Sequence() * kPitch + UnitInBlock() * sizeof(Message)),
        gradients_(Boxes::kBytes + Line() * kPitch + ChunkOffset(0)) {
    const int rank = group.first_unit / plan.units, all_slabs = CeilDiv(sweep.hidden, kWarpUnits);
    const int slabs = CeilDiv(all_slabs - cuda::Warp(), kWarps);
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      // Blocks start at different slabs, so that they do not all send to the same one at once.
      const int slab = (cuda::Warp() + i * kWarps + (rank + 1) * slabs_a_block_) % all_slabs;
      const int warp = Quarter() * slabs_a_block_ + slab % slabs_a_block_;
      ranks_[i] =
          cuda::Pinned(i < slabs && 2 * Quarter() < plan.sequences ? slab / slabs_a_block_ : -1);
      destinations_[i] = cuda::SharedPlace(rank * kPartialsBytes +
                                           (warp * cuda::kWarpSize + 4 * Line()) * sizeof(Real));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const bool is_own = i < slabs && ChunkOffset(chunk) < plan.units * sizeof(Message);
        weights_[i / kBurst][chunk][i % kBurst] =
            LoadFragment<Pass>(sweep, group.layer, is_own ? slab * kWarpUnits : sweep.hidden, 0,
                               group.first_unit * sizeof(Message) + ChunkOffset(chunk));
      }
    }
  }

  __device__ void Run(const Sweep& sweep, const Plan& plan, const Group& group) {
    const auto start = [&](int tile) {
      return Runner<Pass>(sweep, plan, group, pass_, tile, Sequence(),
                          group.first_unit + UnitInBlock());
    };
    boxes_.RunTiles(plan, group, start, [&](auto&&... arguments) { Turn(arguments...); });
    cuda::SyncCluster();
  }

 private:
  // Of this thread's cell.
  __device__ int Sequence() const {
    return threadIdx.x / cuda::kWarpSize / slabs_a_block_ * 2 + Quarter() % 2;
  }
  __device__ int UnitInBlock() const {
    return threadIdx.x / cuda::kWarpSize % slabs_a_block_ * kWarpUnits + Quarter() / 2 * 8 + Line();
  }

  __device__ int OwnSlabs(const Sweep& sweep, const Group& group) const {
    return Min<int>(slabs_a_block_, CeilDiv(sweep.hidden - group.first_unit, kWarpUnits));
  }

  __device__ void Turn(int tile, int step, Runner<Pass>& runner) {
    const int gradients = Boxes::Box(tile, step) * kGradientsBytes;
    typename Pass::Outputs outputs;
    if (has_cells_) {
      boxes_.Await(tile, step);
      const Real product = AddPartials(Boxes::Offset(tile, step));
      outputs = runner.Step(&product);
      own_.Store(gradients, Message::Of([&](int i) { return Math::Round(outputs.message[i]); }));
    }
    __syncthreads();
    if (slabs_a_block_ == 1) {
      MultiplyAndSend<(kChunks + 1) / 2>(tile, step + 1, gradients);
    } else {
      MultiplyAndSend<kChunks>(tile, step + 1, gradients);
    }
    boxes_.Expect(tile, step + 1);
    runner.StoreAndMoveOn(outputs);
  }

  // What no block has written is zero.
  __device__ Real AddPartials(int box) const {
    const auto four = [&](int first) {
      const auto one = [&](int rank) {
        return partials_.template Load<cuda::Vector<Real, 1>>(box + rank * kPartialsBytes)[0];
      };
      const Real a = one(first), b = one(first + 1), c = one(first + 2), d = one(first + 3);
      return (a + b) + (c + d);
    };
    const Real sum = four(0) + four(4);
    return blocks_ > 8 ? sum + (four(8) + four(12)) : sum;
  }

  template <int kUsedChunks>
  __device__ void MultiplyAndSend(int tile, int step, int gradients) const {
    uint4 vectors[kUsedChunks];
#pragma unroll
    for (int chunk = 0; chunk < kUsedChunks; ++chunk) {
      vectors[chunk] = gradients_.template Load<uint4>(gradients + chunk * kChunkBytes);
    }
#pragma unroll
    for (int burst = 0; burst < kSlabs / kBurst; ++burst) {
      typename Math::template Sums<kBurst, Chains(kKind) / kBurst> sums;
#pragma unroll
      for (int chunk = 0; chunk < kUsedChunks; ++chunk) {
        sums.Add(chunk, weights_[burst][chunk], vectors[chunk]);
      }
      Real values[kBurst][4];
      sums.Finish(values);
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const int slab = burst * kBurst + i;
        const uint4 partial = Rounded<cuda::Vector<Real, 4>>(values[i]).words[0];
        if (ranks_[slab] >= 0) boxes_.Send(tile, step, ranks_[slab], destinations_[slab], partial);
      }
    }
  }

  int slabs_a_block_, blocks_;
  bool has_cells_;
  Pass pass_;
  Boxes boxes_;
  cuda::SharedPlace partials_, own_, gradients_;
  // For each slab: its owner, or -1 if this lane has nothing to send, and the place there.
  int ranks_[kSlabs];
  cuda::SharedPlace destinations_[kSlabs];
  Fragment weights_[kSlabs / kBurst][kChunks][kBurst];
};

}  // namespace jaxops::recurrence
