// Plans a user's cell before it has a kernel, so that only the chosen one is compiled.
#pragma once

#include <string>

#include "core/status.h"
#include "recurrence/cuda/plan.h"

namespace jaxops::recurrence {

// `capacity` is that of the LSTM's kernels, which have the same bounds on threads and registers.
Status PlanUserCell(const UserSource& cell, Sweep sweep, Capacity capacity, bool is_aligned,
                    Kernels& sizes, Plan& plan, std::string& program);

}  // namespace jaxops::recurrence
