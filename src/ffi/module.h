// What both compiled modules hold.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/attention.h"
#include "ffi/broadcast.h"
#include "ffi/recurrence.h"
#include "ffi/rows.h"
#include "ffi/scan.h"

namespace jaxops {

template <typename Backend>
void Describe(nanobind::module_& module, const std::vector<Target>& own = {}) {
  nanobind::dict targets, initializers;
  for (const auto& engine :
       {rows::Targets<Backend>(), rows::AttentionTargets<Backend>(), recurrence::Targets<Backend>(),
        scan::Targets<Backend>(), broadcast::Targets<Backend>(), own}) {
    for (const auto [name, handler, initializer] : engine) {
      targets[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
      if (initializer) initializers[name] = nanobind::capsule(reinterpret_cast<void*>(initializer));
    }
  }
  module.attr("targets") = targets;
  module.attr("initializers") = initializers;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jaxops
