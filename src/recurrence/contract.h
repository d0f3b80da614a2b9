// What the recurrence engine computes: the loop over time of one layer, forward or backward.
//
// Both passes are one loop. At each step, every hidden unit of a sequence gets its rows of
// `weights` times the previous step's message, and its cell turns them into the next message:
//
//   pass       a unit's rows   a unit's part of the message
//   forward    one a gate      h
//   backward   one             the gradients of its gates
#pragma once

#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace jaxops::recurrence {

// The numbers are stored in exported programs.
enum class Cell : int32_t { kLstm = 0, kGru = 1, kTanh = 2, kRelu = 3 };
enum class Path : int32_t { kAuto = 0, kCluster = 1, kGrid = 2, kStep = 3 };

// The hidden size is padded to a multiple of this, so that messages are whole 16-byte vectors.
constexpr int kUnitAlignment = 8;

constexpr int kOptions = 4;
// That one pass of a user's cell may read, and write.
constexpr int kMaxStreams = 16;

// Bounds on an LSTM's c, infinite if there are none.
struct Clip {
  double low, high;
  bool nan;  // whether NaN becomes `low`
};

// Wide, [models, directions, batch, hidden]. Only an LSTM has a c.
struct StateArrays {
  void *h, *c;
};

// "Steps" below stands for [models, time, batch, directions], or without `time_major` for
// [models, batch, time, directions]. "Wide" is float32, or float64 for float64.
struct Sweep {
  Cell cell;
  bool backward;
  DType dtype;
  bool tf32;  // whether float32 products may round their operands
  Clip clip;
  Path path;

  int models, time, batch, directions, hidden;  // `time` is at least 1
  // The first of `hidden` that are real. The rest get no input: infinity times their weights of
  // zero would be NaN, and would reach the others.
  int units;
  bool time_major;
  bool reverse;  // of direction 0; direction 1 runs the other way

  const int32_t* lengths;  // [models, batch]; clamped to [0, time]. Null means `time`.
  // A bit for each step, numbered by how many follow it in its sequence. Where it is set, the step
  // takes zeros for its state and its product. [models, directions, batch, words], or null.
  const uint32_t* cuts;
  // Forward: [models, directions, hidden, gates, hidden]. Backward: [..., hidden, hidden, gates].
  const void* weights;
  // Forward: x's projection, [steps, hidden, gates]. Backward: y's gradient, [steps, hidden].
  const void* inputs;
  // Forward: y, [steps, hidden]. Backward: the gradient of the recurrent product,
  // [steps, hidden, gates]. Zero in the padding.
  void* messages;
  // The state or its gradient. Backward, the final h has only what bypasses the weights.
  StateArrays initial, final;
  // A step's derivatives, [steps, hidden, gates] and [steps, hidden, 2]: see cells.h. Forward
  // writes them unless `slopes` is null, and `slopes` may be `inputs`. An RNN has no links.
  void *slopes, *links;

  // Forward only.
  const void* first_message;  // h in `dtype`
  const void* bias;           // wide, [models, directions, hidden, the cell's kBiases]
  // Backward, for a GRU only: the gradient of x's projection, shaped like `messages`.
  void* input_gradients;

  // For a user's cell only, in place of `inputs`, `bias` and `input_gradients`.
  const void* parameters;                                // laid out as its states are
  const void *reads[kMaxStreams], *writes[kMaxStreams];  // see cuda/streams.cuh
  void* sum_boxes;                                       // see cuda/grid_sums.cuh

  // What a built-in cell takes as `option`: see cells.py.
  JAXOPS_HOST_DEVICE double Option(int which) const {
    const double options[kOptions] = {clip.low, clip.high, clip.nan ? clip.low : NAN,
                                      cell == Cell::kRelu ? 1.0 : 0.0};
    return options[which];
  }

  JAXOPS_HOST_DEVICE int64_t StateSize() const {
    return int64_t{models} * directions * batch * hidden;
  }

  // `sequence` counts rows of the state.
  JAXOPS_HOST_DEVICE const uint32_t* CutsOf(int64_t sequence) const {
    return cuts ? cuts + sequence * ((time + 31u) / 32) : nullptr;
  }
};

// What a user's cell is written against: cuda/format2_cells.cuh, or cuda/user_pass.cuh.
enum class SourceFormat : int32_t { kFixedArrays = 0, kStreams = 1 };

// A user's cell is a struct `UserCell` in `text`. In its Sweep, `initial.h` and `final.h` have all
// that it carries, one array after another. `slopes` and `links` are wide, and have as many
// residuals for a unit as the cell says.
struct UserSource {
  const char* text;
  int64_t size;
  SourceFormat format;
  int gates;
  bool has_sums;  // over its units
};
constexpr int kMaxGates = 8;

// A unit's state or its gradient. The first is h.
template <typename Real, int kSize>
struct State {
  Real values[kSize];
};

JAXOPS_HOST_DEVICE bool IsCut(const uint32_t* cuts, unsigned later_steps) {
  return cuts && (cuts[later_steps / 32] >> later_steps % 32 & 1);
}

}  // namespace jaxops::recurrence
