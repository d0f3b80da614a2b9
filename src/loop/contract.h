// A launch of a kernel that jaxops/_src/primitives/loop generated.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace jaxops::loop {

struct Launch {
  std::string_view source;  // defines `jaxops_main`, which takes a pointer for each array
  int64_t blocks;
  int32_t threads;
  int32_t shared_bytes;
  std::vector<void*> arrays = {};
};

}  // namespace jaxops::loop
