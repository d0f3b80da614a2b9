// jaxops._cpu: the CPU handlers, and what tests can force on them.
#include <atomic>
#include <cstring>

#include "broadcast/cpu/engine.h"
#include "ffi/module.h"
#include "recurrence/cpu/engine.h"
#include "rows/cpu/engine.h"
#include "scan/cpu/engine.h"

namespace jaxops {
namespace {

using cpu::Level;

std::atomic<Level> level = cpu::BestLevel();
std::atomic<int64_t> forced_threads = 0;

template <Level kLevel, typename... Arguments>
Status RunEngine(const Arguments&... arguments) {
  using broadcast::RunAt;
  using recurrence::RunAt;
  using rows::RunAt;
  using scan::RunAt;
  if constexpr (requires { rows::Run(arguments...); }) {
    return rows::Run(arguments...);
  } else {
    return RunAt<kLevel>(arguments...);
  }
}

struct CpuBackend {
  using Context = ffi::ThreadPool;
  using ContextTag = ffi::ThreadPool;

  static cpu::Threads ThreadsOf(Context& pool) {
    return {forced_threads ? forced_threads.load() : pool.num_threads(),
            [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
  }

  static Status Copy(void* to, const void* from, size_t bytes, Context) {
    std::memcpy(to, from, bytes);
    return Status::Ok();
  }

  static Status Clear(void* data, size_t bytes, Context) {
    std::memset(data, 0, bytes);
    return Status::Ok();
  }

  template <typename Args>
  static Status Run(const Args& args, Context pool) {
    return AtLevel(args, ThreadsOf(pool));
  }

  template <typename Args>
  static Status Run(const Args& args, Workspace workspace, Context pool) {
    return AtLevel(args, workspace, ThreadsOf(pool));
  }

  template <typename... Arguments>
  static Status AtLevel(const Arguments&... arguments) {
#ifdef JAXOPS_X86_LEVELS
    if (level == Level::kAvx512) return RunEngine<Level::kAvx512>(arguments...);
    if (level == Level::kAvx2) return RunEngine<Level::kAvx2>(arguments...);
#endif
    return RunEngine<Level::kPortable>(arguments...);
  }
};

// No higher than the best level. With 0 threads, calls use as many as the pool has.
void Force(int wanted_level, int64_t threads) {
  level = static_cast<Level>(Clamp(wanted_level, 0, static_cast<int>(cpu::BestLevel())));
  forced_threads = Max<int64_t>(threads, 0);
}

}  // namespace

NB_MODULE(_cpu, module) {
  Describe<CpuBackend>(module);
  module.attr("best_level") = static_cast<int>(cpu::BestLevel());
  module.def("force", Force);
}

}  // namespace jaxops
