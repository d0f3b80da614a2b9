// The grid path: blocks read each message from the output array, through the L2 cache.
//
// The array starts out filled with a NaN that no block writes, and readers poll until it is gone.
// Data that is its own flag takes one trip to the cache, where a barrier would take three, and
// needs no workspace. All blocks of a group must be resident at once.
#pragma once

#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/outbox.cuh"
#include "recurrence/cuda/passes.cuh"
#include "recurrence/cuda/weights.cuh"

namespace jaxops::recurrence {

// Sixteen bytes at once, as the whole GPU sees them.
__device__ inline void LoadAtomically(const void* address, uint4& value) {
  asm volatile(
      "{ .reg .b128 all; .reg .b64 low, high;\n"
      "ld.relaxed.gpu.global.b128 all, [%4];\n"
      "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(address)
      : "memory");
}

__device__ inline void StoreAtomically(void* address, uint4 value) {
  asm volatile(
      "{ .reg .b128 all; .reg .b64 low, high;\n"
      "mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 all, {low, high};\n"
      "st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

template <typename Pass>
class GridExchange {
  using Message = typename Pass::Message;
  static constexpr int kChunks = Window<Pass>::kChunks;
  static constexpr int kOctetVectors = Outbox<Message>::kOctetVectors;
  // Both are NaN as a float32, and as a pair of either half.
  static constexpr uint32_t kUnwritten = kUnwrittenByte * 0x01010101u, kOtherNaN = 0x7fff7fff;

 public:
  __device__ GridExchange(const Sweep& sweep, const Plan& plan, const Group& group,
                          const WarpShare& share)
      : sweep_(sweep),
        plan_(plan),
        group_(group),
        window_(sweep, plan, share),
        outbox_(plan, threadIdx.x % cuda::kWarpSize / kUnitAlignment,
                Min(Member(), kOctetVectors - 1)) {}

  // Starts reading. `cursor` is that of sequence Line() of the tile.
  __device__ void Request(int step, int tile, Cursor cursor) {
    const char* message = group_.Received<Message>(tile * plan_.sequences + Line(), step, cursor);
    is_reading_ = message != nullptr;
    is_polling_ = is_reading_ && step > 0;  // The caller's first message may hold any NaN.
    source_ = message + window_.offset;
    Fetch(is_reading_ ? window_.first_present : 0);
  }

  __device__ void Receive(int, int) { Poll(window_.first_present); }

  __device__ void MoveWindow(int first) {
    source_ += kChunks * kChunkBytes;
    Fetch(is_reading_ ? window_.Present(first) : 0);
    Poll(window_.Present(first));
  }

  __device__ void Read(int) {}

  __device__ uint4 Operand(int chunk) const { return Pass::Math::Round(vectors_[chunk]); }

  // The fill may have left the cache, and a poll must not wait for memory.
  __device__ void Prefetch(int64_t at) const { cuda::Prefetch(At<Message>(sweep_.messages, at)); }

  __device__ void Send(int, int, bool, Message message, bool active, int64_t at) {
    uint4 vector = outbox_.Collect(message);
    if (vector.x == kUnwritten) vector.x = kOtherNaN;
    if (active && Member() < kOctetVectors) {
      auto* octet = reinterpret_cast<uint4*>(At<Message>(sweep_.messages, at - Member()));
      StoreAtomically(octet + Member(), vector);
    }
  }

 private:
  __device__ static int Member() { return threadIdx.x % kUnitAlignment; }

  __device__ void Fetch(uint32_t wanted) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (wanted >> chunk & 1) {
        LoadAtomically(source_ + chunk * kChunkBytes, vectors_[chunk]);
      }
    }
  }

  __device__ void Poll(uint32_t present) {
    const uint32_t awaited = is_polling_ ? present : 0;
    while (true) {
      uint32_t missing = 0;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (vectors_[chunk].x == kUnwritten) missing |= 1u << chunk;
      }
      missing &= awaited;
      if (!__any_sync(cuda::kAllLanes, missing)) return;
      Fetch(missing);
    }
  }

  const Sweep& sweep_;
  const Plan& plan_;
  const Group& group_;
  Window<Pass> window_;
  Outbox<Message> outbox_;
  uint4 vectors_[kChunks] = {};
  const char* source_;
  bool is_reading_, is_polling_;
};

}  // namespace jaxops::recurrence
