#pragma once

#include <cstdint>
#include <string>

#include "core/arithmetic.h"
#include "core/status.h"

namespace jaxops {

// Hands out pieces of the scratch buffer that XLA allocated for one call.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 256;

  Workspace(void* data, int64_t bytes) : next_(static_cast<char*>(data)), bytes_left_(bytes) {}

  int64_t bytes_left() const { return bytes_left_; }

  template <typename T>
  Status Take(int64_t count, T*& piece) {
    const int64_t bytes = CeilDiv(count * sizeof(T), kAlignment) * kAlignment;
    if (bytes > bytes_left_) {
      return Status::Error("the workspace is too small: " + std::to_string(bytes) +
                           " more bytes are needed and " + std::to_string(bytes_left_) +
                           " are left");
    }
    piece = reinterpret_cast<T*>(next_);
    next_ += bytes;
    bytes_left_ -= bytes;
    return Status::Ok();
  }

 private:
  char* next_;
  int64_t bytes_left_;
};

}  // namespace jaxops
