// For tests: a kernel on a stream of its own that holds multiprocessors, as a collective does.
#pragma once

#include "core/status.h"

namespace jaxops::cuda {

// Returns once `multiprocessors` of the current GPU are held.
Status Occupy(int multiprocessors);

// `were_held` is false if the kernel had given up waiting, as it does after a few seconds.
Status Release(bool& were_held);

}  // namespace jaxops::cuda
