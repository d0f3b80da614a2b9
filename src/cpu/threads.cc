#include "cpu/threads.h"

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "core/arithmetic.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxops::cpu {
namespace {

// Outlives the call, since a helper may start after all tasks are done.
struct Job {
  int64_t tasks;
  const std::function<void(int64_t)>* task;
  std::fenv_t rounding;  // the caller's, which says whether subnormals are flushed
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::condition_variable all_done;
  int64_t done = 0;
  std::exception_ptr error;

  void Work() {
    int64_t own = 0;
    for (int64_t i; (i = next++) < tasks; ++own) {
      try {
        (*task)(i);
      } catch (...) {
        const std::lock_guard lock(mutex);
        if (!error) error = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex);
    if ((done += own) == tasks) all_done.notify_all();
  }
};

}  // namespace

// The caller may be one of the pool's threads, and all others may be busy. So it takes tasks too,
// and waits only for those that a running thread has taken: waiting for a helper to start could
// deadlock.
void Threads::ForEach(int64_t tasks, const std::function<void(int64_t)>& task) const {
  if (tasks <= 1 || count <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  const auto job = std::make_shared<Job>();
  job->tasks = tasks, job->task = &task;
  std::fegetenv(&job->rounding);
  for (int64_t i = 1; i < Min(count, tasks); ++i) {
    schedule([job] {
      std::fenv_t own;
      std::fegetenv(&own), std::fesetenv(&job->rounding);
      job->Work();
      std::fesetenv(&own);
    });
  }
  job->Work();
  std::unique_lock lock(job->mutex);
  job->all_done.wait(lock, [&] { return job->done == tasks; });
  if (job->error) std::rethrow_exception(job->error);
}

// As in ForEach, a thread waits only for parts that another is running: it takes those that are
// left.
void Threads::InRounds(int64_t rounds, int64_t parts,
                       const std::function<void(int64_t, int64_t)>& task) const {
  // Counts of rounds. Each has a cache line of its own, which as a rule one thread writes.
  struct Part {
    alignas(kCacheLine) std::atomic<int64_t> taken = 0;
    alignas(kCacheLine) std::atomic<int64_t> done = 0;
  };
  constexpr int kSpinsToTake = 4096, kSpinsToYield = 1 << 15;
  std::vector<Part> counts(parts);
  const auto take = [&](int64_t round, int64_t part) {
    int64_t expected = round;
    if (!counts[part].taken.compare_exchange_strong(expected, round + 1)) return false;
    task(round, part);
    counts[part].done.store(round + 1, std::memory_order_release);
    return true;
  };
  ForEach(parts, [&](int64_t own) {
    bool is_alone = false;  // whether it took another's part in the last round
    // A thread that comes late finds the earlier rounds done.
    for (int64_t round = 0; round < rounds; ++round) {
      if (counts[own].taken <= round) take(round, own);
      int64_t spins = std::exchange(is_alone, false) ? kSpinsToTake : 0;
      for (int64_t i = 1; i <= parts; ++i) {
        const int64_t part = (own + i) % parts;
        for (bool has_tried = false; counts[part].done <= round; ++spins) {
          if (spins >= kSpinsToTake && !std::exchange(has_tried, true))
            is_alone |= take(round, part);
          if (spins > kSpinsToYield) std::this_thread::yield();
        }
      }
    }
  });
}

void PrepareToFill([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t start = reinterpret_cast<intptr_t>(data), first = RoundUp(start, kHugePage);
  const int64_t length = (start + bytes - first) / kHugePage * kHugePage;
  if (length > kHugePage) madvise(reinterpret_cast<void*>(first), length, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops::cpu
