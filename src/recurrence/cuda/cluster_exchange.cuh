// The cluster path: a block writes its part of each message into every block's shared memory.
//
// A tile has two inboxes, used in turn, each with a barrier that counts the bytes that have come.
// Two are enough: a block sends for step s + 1 only after it has heard from all others for step s,
// which they sent after reading step s - 1.
#pragma once

#include <cuda/std/bit>

#include "cuda/cluster.cuh"
#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/outbox.cuh"
#include "recurrence/cuda/passes.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

template <typename Pass>
class ClusterExchange {
  using Message = typename Pass::Message;
  static constexpr int kOctetVectors = Outbox<Message>::kOctetVectors;
  // A warp's vectors go to neighbouring lanes; further lanes serve further blocks.
  static constexpr int kLanesPerBlock = ::cuda::std::bit_ceil(4u * kOctetVectors);

 public:
  __device__ ClusterExchange(const Sweep& sweep, const Plan& plan, const Group& group,
                             const WarpShare& share)
      : sweep_(sweep),
        plan_(plan),
        window_(sweep, plan, share),
        outbox_(plan, Octet(), Vector()),
        barriers_(plan.barriers),
        source_(plan.inbox + Line() * Pitch() + window_.offset),
        destination_(plan.inbox + SentSequence() * Pitch() + SentUnit(group) * sizeof(Message) +
                     Vector() * sizeof(uint4)) {
    const bool sends = threadIdx.x % kLanesPerBlock < 4 * kOctetVectors &&
                       SentSequence() < plan.sequences && SentUnit(group) < sweep.hidden;
    first_rank_ = cuda::Pinned<int>(sends ? threadIdx.x % cuda::kWarpSize / kLanesPerBlock : plan.blocks);
    expected_ = cuda::Pinned(threadIdx.x == 0 ? plan.sequences * MessageBytes<Pass>(sweep) : 0);

    if (threadIdx.x < 2 * plan.tiles) cuda::InitBarrier(Barrier(threadIdx.x));
    for (int i = 0; i < plan.tiles * plan.sequences; ++i) {
      const auto* first =
          reinterpret_cast<const uint4*>(group.Received<Message>(i, 0, group.Start(i)));
      auto* row = reinterpret_cast<uint4*>(cuda::DynamicSharedMemory() + plan.inbox +
                                           Slot(i / plan.sequences, 0) * plan.inbox_bytes +
                                           i % plan.sequences * Pitch());
      for (int j = threadIdx.x; j * sizeof(uint4) < MessageBytes<Pass>(sweep); j += kThreads) {
        row[j] = first ? Pass::Math::Round(first[j]) : uint4{};
      }
    }
    cuda::SyncCluster();
  }

  // No block may exit while its messages are on their way.
  __device__ ~ClusterExchange() { cuda::SyncCluster(); }

  __device__ void Request(int, int, Cursor) {}

  __device__ void Receive(int step, int tile) {
    offset_ = Slot(tile, step) * plan_.inbox_bytes;
    present_ = window_.first_present;
    if (step > 0) cuda::AwaitPhase(Barrier(Slot(tile, step)), (step - 1) >> 1 & 1);
  }

  __device__ void MoveWindow(int first) {
    offset_ += window_.kChunks * kChunkBytes;
    present_ = window_.Present(first);
  }

  __device__ void Read(int chunk) {
    if (present_ >> chunk & 1) {
      ring_[chunk % kRing] = source_.Load<uint4>(offset_ + chunk * kChunkBytes);
    }
  }

  __device__ uint4 Operand(int chunk) const { return ring_[chunk % kRing]; }

  __device__ void Prefetch(int64_t) const {}

  // Sequences that have ended send too, so that a barrier always waits for the same bytes.
  __device__ void Send(int step, int tile, bool is_last, Message message, bool active, int64_t at) {
    const uint4 vector = Pass::Math::Round(outbox_.Collect(message));
    const int slot = Slot(tile, step + 1), ranks = is_last ? 0 : plan_.blocks;
    const uint32_t address = destination_.Address(slot * plan_.inbox_bytes);
#pragma unroll 1
    for (int rank = first_rank_; rank < ranks; rank += cuda::kWarpSize / kLanesPerBlock) {
      cuda::SendToBlock(rank, address, vector, Barrier(slot));
    }
    if (expected_ > 0 && !is_last) cuda::ExpectBytes(Barrier(slot), expected_);
    if (active) *At<Message>(sweep_.messages, at) = message;
  }

 private:
  // A chunk that is not read leaves zeros or an earlier chunk of the same message in its place.
  static constexpr int kRing = Min(2 * kLookahead, Window<Pass>::kChunks);

  // Of the vector that this lane sends.
  __device__ static int Octet() { return threadIdx.x % kLanesPerBlock / kOctetVectors % 4; }
  __device__ static int Vector() { return threadIdx.x % kLanesPerBlock % kOctetVectors; }
  __device__ static int SentThread() {
    return threadIdx.x / cuda::kWarpSize * cuda::kWarpSize + Octet() * kUnitAlignment;
  }
  __device__ int SentSequence() const { return SentThread() / plan_.units; }
  __device__ int SentUnit(const Group& group) const {
    return group.first_unit + SentThread() % plan_.units;
  }

  __device__ int Pitch() const { return MessagePitch(MessageBytes<Pass>(sweep_)); }
  __device__ static int Slot(int tile, int step) { return 2 * tile + (step & 1); }
  __device__ uint32_t Barrier(int slot) const { return barriers_.Address(slot * sizeof(uint64_t)); }

  const Sweep& sweep_;
  const Plan& plan_;
  Window<Pass> window_;
  Outbox<Message> outbox_;
  cuda::SharedPlace barriers_, source_, destination_;
  int first_rank_;
  int expected_;  // bytes of a message, in the one thread that tells the barrier
  int offset_;    // of the window, from source_
  uint32_t present_;
  uint4 ring_[kRing] = {};
};

}  // namespace jaxops::recurrence
