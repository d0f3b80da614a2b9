// The backward pass on a cluster, with all weights in registers.
//
// Sending every block all gate gradients would take four times the forward pass's traffic, and
// that traffic bounds a step. So a block multiplies only its own units' gate gradients, and sends
// each other block a partial sum of that block's dh. The owner adds those in a fixed order.
#pragma once

#include "recurrence/cuda/cluster_slabs.cuh"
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
  // Without tensor cores a step is long, and pairs would only double its code.
  static constexpr bool kStepsInPairs = Math::kTensor;
  // A box has a partial sum from each block for each thread.
  static constexpr int kPartialsBytes = kThreads * sizeof(Real);
  using Boxes = Mailboxes<Tiles(kKind), kMaxClusterBlocks * kPartialsBytes, 1>;

 public:
  static constexpr int kSharedBytes = Boxes::kBytes + Boxes::kBoxes * kGradientsBytes;

  __device__ ClusterBackward(const Sweep& sweep, const Plan& plan, const Group& group)
      : layout_(sweep, plan, group),
        slabs_a_block_(plan.units / kWarpUnits),
        blocks_(cuda::Pinned(plan.blocks)),
        has_cells_(__any_sync(cuda::kAllLanes, layout_.Sequence() < plan.sequences)),
        packs_sends_(cuda::Pinned<int>(layout_.PacksSends())),
        pass_(sweep, plan,
              {group.layer, group.first_unit + layout_.UnitInBlock(), layout_.Sequence()}),
        boxes_(kSharedBytes, plan.blocks * layout_.ReceivingThreads() * sizeof(Real)),
        partials_(threadIdx.x * sizeof(Real)),
        own_(Boxes::kBytes + layout_.Sequence() * kPitch + layout_.UnitInBlock() * sizeof(Message)),
        gradients_(Boxes::kBytes + Line() * kPitch + ChunkOffset(0)) {
    const int rank = group.first_unit / plan.units;
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      const auto route = layout_.RouteOf(i);
      ranks_[i] = cuda::Pinned(route.owner);
      destinations_[i] = cuda::SharedPlace(rank * kPartialsBytes + route.thread * sizeof(Real));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const bool is_own = ChunkOffset(chunk) < plan.units * sizeof(Message);
        weights_[i / kBurst][chunk][i % kBurst] =
            LoadFragment<Pass>(sweep, group.layer, is_own ? route.first_unit : sweep.hidden, 0,
                               group.first_unit * sizeof(Message) + ChunkOffset(chunk));
      }
    }
  }

  __device__ void Run(const Sweep& sweep, const Plan& plan, const Group& group) {
    const auto start = [&](int tile) {
      return Runner<Pass>(sweep, plan, group, pass_, tile, layout_.Sequence(),
                          group.first_unit + layout_.UnitInBlock());
    };
    boxes_.template RunTiles<kStepsInPairs>(plan, group, start,
                                            [&](auto&&... arguments) { Turn(arguments...); });
    cuda::SyncCluster();
  }

 private:
  __device__ void Turn(int tile, unsigned step, Runner<Pass>& runner) {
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
    // The branch comes first, so that all loads are under way before the first sum waits.
    if (blocks_ > 8) return (four(0) + four(4)) + (four(8) + four(12));
    return four(0) + four(4);
  }

  template <int kUsedChunks>
  __device__ void MultiplyAndSend(int tile, unsigned step, int gradients) const {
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
      if constexpr (kBurst == 2) {
        values[0][1] = packs_sends_ ? values[1][0] : values[0][1];
        values[0][3] = packs_sends_ ? values[1][2] : values[0][3];
      }
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const int slab = burst * kBurst + i;
        const uint4 partial = Rounded<cuda::Vector<Real, 4>>(values[i]).words[0];
        if (ranks_[slab] >= 0) boxes_.Send(tile, step, ranks_[slab], destinations_[slab], partial);
      }
    }
  }

  SlabLayout<kSlabs> layout_;
  int slabs_a_block_, blocks_;
  bool has_cells_, packs_sends_;
  Pass pass_;
  Boxes boxes_;
  cuda::SharedPlace partials_, own_, gradients_;
  // For each slab: its owner, or -1 if this lane has nothing to send, and the place there.
  int ranks_[kSlabs];
  cuda::SharedPlace destinations_[kSlabs];
  Fragment weights_[kSlabs / kBurst][kChunks][kBurst];
};

}  // namespace jaxops::recurrence
