// What both compiled modules hold.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/attention.h"
#include "ffi/broadcast.h"
#include "ffi/recurrence.h"
#include "ffi/rows.h"
#include "ffi/scan.h"
#include "ffi/ties.h"

namespace jaxops {

template <typename Backend>
void Describe(nanobind::module_& module, const std::vector<Target>& platform_targets = {}) {
  nanobind::dict targets;
  for (const auto& engine :
       {rows::Targets<Backend>(), rows::AttentionTargets<Backend>(), rows::TiesTargets<Backend>(),
        recurrence::Targets<Backend>(), scan::Targets<Backend>(), broadcast::Targets<Backend>(),
        platform_targets}) {
    for (const auto [name, handler] : engine) {
      targets[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
  }
  module.attr("targets") = targets;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jaxops
