// Runs a loop kernel's source on the host. Each thread of a block is a fiber that runs until it
// meets a barrier, so a missing barrier gives a wrong result in one of the two orders of threads.
#include <math.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx;

namespace jaxops::loop {
alignas(16) char shared_memory[96 * 1024];
}

constexpr int kMostThreads = 1024, kStackBytes = 1 << 19;

struct Fiber {
  ucontext_t context;
  bool is_done;
  long barriers[2];  // that it has reached: those of its warp, and those of the block
  int word;
};
static Fiber fibers[kMostThreads];
static ucontext_t scheduler;
static int thread_count;

static void Wait(int kind, int first, int end) {
  Fiber& self = fibers[threadIdx.x];
  ++self.barriers[kind];
  for (int other = first; other < end; ++other) {
    while (fibers[other].barriers[kind] < self.barriers[kind]) {
      if (fibers[other].is_done) abort();
      swapcontext(&self.context, &scheduler);
    }
  }
}
static void __syncthreads() { Wait(1, 0, thread_count); }
static void __syncwarp() { Wait(0, threadIdx.x & ~31, (threadIdx.x | 31) + 1); }

static int WordOf(int thread, int word) {
  fibers[threadIdx.x].word = word;
  __syncwarp();
  word = fibers[thread].word;
  __syncwarp();
  return word;
}
static int __shfl_sync(unsigned, int word, int source, int width) {
  return WordOf(threadIdx.x / width * width + source % width, word);
}
static int __shfl_xor_sync(unsigned, int word, int bits) {
  return WordOf(threadIdx.x ^ bits, word);
}

using __half = _Float16;
struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  __nv_bfloat16(float value) {
    uint32_t word;
    memcpy(&word, &value, 4);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
  uint16_t bits;
};

static int min(int a, int b) { return a < b ? a : b; }
static float __fmul_rn(float a, float b) { return a * b; }
static double __dmul_rn(double a, double b) { return a * b; }
static int __popcll(uint64_t x) { return __builtin_popcountll(x); }
static int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }
static int64_t __mul64hi(int64_t a, int64_t b) { return __int128(a) * b >> 64; }
static uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
template <typename T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}
template <typename T>
T erfinv(T y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double low = 0, high = 6;
  for (int i = 0; i < 64; ++i) {
    const double middle = (low + high) / 2;
    (fabs(y) < 0.5 ? erf(middle) < fabs(y) : erfc(middle) > 1. - fabs(y)) ? low = middle
                                                                          : high = middle;
  }
  return copysign(low, double(y));
}

static void CallKernel();
static void** arrays;

static void RunThread() {
  CallKernel();
  fibers[threadIdx.x].is_done = true;
}

extern "C" void Run(void** pointers, long blocks, int threads, int is_backward) {
  arrays = pointers;
  thread_count = threads;
  char* stacks = static_cast<char*>(malloc(size_t{kStackBytes} * threads));
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(jaxops::loop::shared_memory, 0xff, sizeof(jaxops::loop::shared_memory));
    for (int i = 0; i < threads; ++i) {
      fibers[i] = {};
      getcontext(&fibers[i].context);
      fibers[i].context.uc_stack = {stacks + size_t{kStackBytes} * i, 0, kStackBytes};
      fibers[i].context.uc_link = &scheduler;
      makecontext(&fibers[i].context, RunThread, 0);
    }
    for (bool is_running = true; is_running;) {
      is_running = false;
      for (int i = 0; i < threads; ++i) {
        threadIdx.x = is_backward ? threads - 1 - i : i;
        if (fibers[threadIdx.x].is_done) continue;
        is_running = true;
        swapcontext(&scheduler, &fibers[threadIdx.x].context);
      }
    }
  }
  free(stacks);
}

// Turns into whichever pointer the kernel takes.
struct AnyPointer {
  template <typename T>
  operator T*() const {
    return static_cast<T*>(arrays[place]);
  }
  int place;
};
