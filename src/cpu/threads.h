// Shares a call's tasks among a pool's threads. What a task computes never depends on their number.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace jaxops::cpu {

struct Threads {
  int64_t count = 1;
  std::function<void(std::function<void()>)> schedule;

  // Calls `task(i)` for each i in [0, tasks), and rethrows the first exception.
  void ForEach(int64_t tasks, const std::function<void(int64_t)>& task) const;

  // Calls `task(round, part)` for each part of each round, and starts a round only when the last is
  // done. Threads spin in between, and keep to one part while they can. `task` must not throw.
  void InRounds(int64_t rounds, int64_t parts,
                const std::function<void(int64_t, int64_t)>& task) const;
};

// Two lines of 64 bytes, which processors fetch together.
constexpr size_t kCacheLine = 128;

// Zeros that start a cache line, so that threads which divide them do not write to the same one.
template <typename T>
class SharedArray {
 public:
  explicit SharedArray(size_t size) : lines_(size * sizeof(T) / kCacheLine + 1) {}
  T& operator[](size_t i) { return reinterpret_cast<T*>(lines_.data())[i]; }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// About 50 us of memory traffic: less does not pay for waking a thread.
constexpr int64_t kTaskBytes = 1 << 19;

// Asks for huge pages, as NumPy does. Faulting in a fresh result 4 KiB at a time takes several
// times as long as writing it.
void PrepareToFill(void* data, int64_t bytes);

}  // namespace jaxops::cpu
