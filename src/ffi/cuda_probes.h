#pragma once

#include <nanobind/nanobind.h>

namespace jaxops {

// What tests and benchmarks ask of the CUDA module, as its submodule `probes`. No op uses any of
// it.
void AddProbes(nanobind::module_ probes, nanobind::dict targets);

}  // namespace jaxops
