// The grid path's messages, which blocks read from the output array, through the L2 cache.
//
// The array starts out filled with a NaN that no block writes, and readers poll until it is gone.
// Data that is its own flag takes one trip to the cache, where a barrier would take three, and
// needs no workspace. All blocks of a group must be resident at once.
#pragma once

#include "recurrence/cuda/grid_weights.cuh"
#include "recurrence/cuda/group.cuh"
#include "recurrence/cuda/pass.cuh"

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

// Both are NaN as a float32, and as a pair of either half.
constexpr uint32_t kUnwritten = kUnwrittenByte * 0x01010101u, kOtherNaN = 0x7fff7fff;

// Eight threads have adjacent units of one sequence, and write them as whole vectors.
template <typename Message>
class MessageWriter {
  static constexpr int kVectors = kUnitAlignment * sizeof(Message) / sizeof(uint4);

 public:
  __device__ explicit MessageWriter(const Plan& plan)
      : member_(cuda::Pinned<int>(threadIdx.x % kUnitAlignment)),
        own_(plan.outbox + threadIdx.x * sizeof(Message)),
        collected_(plan.outbox + (threadIdx.x - member_) * sizeof(Message) +
                   Min(member_, kVectors - 1) * sizeof(uint4)) {}

  // By the whole warp, and once between two of the block's barriers.
  __device__ void Write(Message message, bool is_wanted, Message* destination) const {
    if constexpr (sizeof(Message) != sizeof(uint4)) {
      own_.Store(0, message);
      __syncwarp();
    }
#pragma unroll
    for (int first = 0; first < kVectors; first += kUnitAlignment) {
      uint4 vector;
      if constexpr (sizeof(Message) == sizeof(uint4)) {
        memcpy(&vector, &message, sizeof(vector));
      } else {
        const bool exists = first == 0 || first + member_ < kVectors;
        vector = collected_.Load<uint4>(exists ? first * sizeof(uint4) : 0);
      }
      if (vector.x == kUnwritten) vector.x = kOtherNaN;
      if (is_wanted && first + member_ < kVectors) {
        StoreAtomically(reinterpret_cast<uint4*>(destination - member_) + first + member_, vector);
      }
    }
  }

 private:
  int member_;
  cuda::SharedPlace own_, collected_;
};

// Reads a lane's quarter of its warp's split, a window at a time. A chunk that does not exist is
// zero. A null message leaves the old values: zero at step 0, and later for a sequence that has
// ended.
template <typename Pass, typename Shape>
class MessageReader {
  static constexpr int kWindow = Shape::kWindow;

 public:
  __device__ MessageReader(const Sweep& sweep, const Plan& plan, const WarpShare& share)
      : offset_(ChunkOffset(share.first_chunk)) {
    const int left = CeilDiv(Max(MessageBytes<Pass>(sweep) - offset_, 0), kChunkBytes);
    chunks_ = cuda::Pinned(Min(left, plan.chunks));
    is_short_ = chunks_ < RoundUp(plan.chunks, Shape::kBurst);
  }

  // Starts reading `message`, which may be null. The caller's first message may hold any NaN.
  __device__ void Request(const char* message, bool is_first) {
    source_ = message + offset_;
    chunks_left_ = message ? chunks_ : 0;
    is_polling_ = !is_first;
    Fetch(Present());
  }

  // The whole warp must call this and MoveWindow.
  __device__ void Await() {
    const uint32_t awaited = is_polling_ ? Present() : 0;
    while (true) {
      uint32_t missing = 0;
#pragma unroll
      for (int i = 0; i < kWindow; ++i) {
        if (vectors_[i].x == kUnwritten) missing |= 1u << i;
      }
      missing &= awaited;
      if (!__any_sync(cuda::kAllLanes, missing)) return;
      Fetch(missing);
    }
  }

  __device__ void MoveWindow() {
    source_ += kWindow * kChunkBytes;
    chunks_left_ = Max(chunks_left_ - kWindow, 0);
    // The last window's values would meet weights of zero, but they may be infinite.
    if (is_short_ && chunks_left_ < kWindow) {
#pragma unroll
      for (uint4& vector : vectors_) vector = {};
    }
    Fetch(Present());
    Await();
  }

  __device__ uint4 Operand(int i) const { return Pass::Math::Round(vectors_[i]); }

 private:
  // A bit for each chunk of the window that exists.
  __device__ uint32_t Present() const { return (1u << Min(chunks_left_, kWindow)) - 1; }

  __device__ void Fetch(uint32_t wanted) {
#pragma unroll
    for (int i = 0; i < kWindow; ++i) {
      if (wanted >> i & 1) LoadAtomically(source_ + i * kChunkBytes, vectors_[i]);
    }
  }

  int offset_, chunks_;
  const char* source_;
  int chunks_left_;
  bool is_short_;  // whether the product takes more chunks than this lane has
  bool is_polling_;
  uint4 vectors_[kWindow] = {};
};

}  // namespace jaxops::recurrence
