// The row engine's contract with its back ends:
//
//   out[target[e]] += weight[e] * x[source[e]]    for each entry e
//
// Arrays are [examples, outer, example_rows, heads, width]. Each example has its own entries, and
// rows and entries are numbered across examples. All `outer` slices share the entries.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "core/fast_divisor.h"
#include "core/index_array.h"

namespace jaxops::rows {

// The enums' values are stored in exported programs: add to them, never renumber.
enum class Addressing : int32_t { kPosition = 0, kIndices = 1, kSortedIndices = 2, kOffsets = 3 };
enum class Operation : int32_t {
  kSum = 0,
  kAddTo = 1,      // `out` holds a base, and rows without an entry are not touched
  kOverwrite = 2,  // the same, and no two entries have one target
  kMax = 3,
  kMin = 4,
};

// What stands in for a row when an entry has none.
constexpr int64_t kSkipped = -1;
constexpr int64_t kOutOfRange = -2;

struct Shape {
  int64_t entries;
  int64_t example_entries;
  FastDivisor example_of_entry;
  int64_t outer;
  int64_t heads;
  int64_t width;

  JAXOPS_HOST_DEVICE int64_t row_size() const { return heads * width; }

  // Winners are numbered within their example.
  JAXOPS_HOST_DEVICE int32_t WithinExample(int64_t entry) const {
    return entry - example_of_entry.Divide(entry) * example_entries;
  }
};

// Row r owns entries [offsets[r], offsets[r + 1]). The last offset caps the others, so that a
// negative one, which marks them as invalid, leaves no entries at all.
class Offsets {
 public:
  JAXOPS_HOST_DEVICE Offsets(IndexArray values, int64_t rows, int64_t entries)
      : values_(values), end_(Clamp(values[rows], 0, entries)) {}

  JAXOPS_HOST_DEVICE int64_t operator[](int64_t row) const { return Clamp(values_[row], 0, end_); }
  JAXOPS_HOST_DEVICE int64_t end() const { return end_; }

 private:
  IndexArray values_;
  int64_t end_;
};

// How entries name the rows of one array.
struct Side {
  Addressing addressing;
  IndexArray index;  // [entries] ids, [rows + 1] offsets, or none
  int64_t rows;
  int64_t example_rows;
  FastDivisor example_of_row;
  int64_t example_gap;  // rows of other outer slices between one example and the next
  int64_t row_size;     // heads * width
  bool skips;
  int64_t skip;            // if so, the id that is absent without being out of range
  bool wrap;               // negative ids count from the end
  const void* divisors;    // [rows] in the accumulation type, or none
  const int32_t* winners;  // shaped as the array: the one entry that each element admits, or none

  JAXOPS_HOST_DEVICE int64_t RowOfId(int64_t id) const {
    if (skips && id == skip) return kSkipped;
    if (wrap && id < 0) id += rows;
    return InRange(id, rows) ? id : kOutOfRange;
  }

  JAXOPS_HOST_DEVICE int64_t RowOfEntry(int64_t entry, int64_t entries) const {
    if (addressing == Addressing::kPosition) return entry;
    if (addressing != Addressing::kOffsets) return RowOfId(index[entry]);
    const Offsets offsets(index, rows, entries);
    if (entry >= offsets.end()) return kSkipped;
    return PartitionPoint(1, rows, [&](int64_t row) { return index[row] <= entry; }) - 1;
  }

  // Where `row` starts in the first outer slice, in elements.
  JAXOPS_HOST_DEVICE int64_t Locate(int64_t row) const {
    if (example_gap != 0) row += example_of_row.Divide(row) * example_gap;
    return row * row_size;
  }
};

// Which entry stands at each place, where targets are listed in the order of their rows. Sources,
// weights and winners keep the entries' own numbers.
//
// One sort serves ops that wrap negative ids and ops that drop them: it puts such an entry with the
// row that it wraps to, and marks it by counting its number from the end too.
struct Order {
  IndexArray entries;  // none if each place holds its own entry
  bool wraps;          // else a marked entry is absent

  struct Item {
    int64_t entry;  // kSkipped for a value that names none
    bool is_present;
  };

  // Of what `entries` holds. Any value is safe.
  JAXOPS_HOST_DEVICE Item Decode(int64_t stored, int64_t count) const {
    const int64_t entry = stored < 0 ? stored + count : stored;
    if (!InRange(entry, count)) return {kSkipped, false};
    return {entry, wraps || stored >= 0};
  }

  JAXOPS_HOST_DEVICE Item At(int64_t place, int64_t count) const {
    return entries ? Decode(entries[place], count) : Item{place, true};
  }
};

struct MapArgs {
  Operation operation;
  DType dtype;
  Shape shape;
  Side source;
  Side target;
  const void* x;
  const void* weights;  // [1 or outer, entries, heads], or none
  DType weight_dtype;   // the accumulation type, unless HasFeatureWeights
  bool weights_vary_by_outer;
  const void* fill;  // [examples]: the value of a target without entries; none means zero
  bool strict;       // a source out of range invalidates its target, and invalid offsets all
  const int32_t* last_offset_sign;  // if strict and a side has offsets: the last one's top half
  void* out;
  int32_t* out_winners;  // for kMax and kMin, or none
  Order order;           // for a reduction by offsets or sorted ids, which then do not wrap

  // A weight for each element of an entry's row. These may have any float type.
  bool HasFeatureWeights() const {
    return weights && shape.width == 1 && shape.heads > 1 && IsFloat(dtype) &&
           target.addressing == Addressing::kOffsets;
  }
};

// out[outer, e, head] = <x[source[e], head], y[target[e], head]>, in the accumulation type.
struct DotArgs {
  DType dtype;
  Shape shape;
  Side source;
  Side target;
  const void* x;
  const void* y;
  void* out;
};

// The stable order of ids. Entries without a row come last, as `side.rows`.
struct SortArgs {
  int64_t entries;
  Side side;
  void* rows;   // [entries], in rising order
  void* order;  // [entries], marked as in Order if the side wraps
  bool are_64_bit;
};

// starts[r] is the number of sorted ids that are below r, for r from 0 to `rows`.
struct StartsArgs {
  IndexArray ids;
  int64_t entries;
  int64_t rows;
  void* starts;
  bool starts_are_64_bit;
};

// For each entry, among those that name its row: whether it is the last, or how many there are.
// One of the two outputs is given. An absent entry gets false or 0.
struct DuplicatesArgs {
  int64_t entries;
  Side side;
  bool* is_last;
  int32_t* counts;
  Order order;  // if there is one, the ids are its sorted rows, and marked entries count
};

// What a step does with each row's summed gradient.
enum class Rule : int32_t {
  kSgd = 0,
  kAdagrad = 1,
  kRowwiseAdagrad = 2,
  kAdam = 3,
  kSquareNorm = 4,  // no update: the row's sum of squares goes to one of its entries' places
};

// A row-sparse optimizer's step: a sum as in a map, by unsorted target ids, that updates each row
// with entries instead of being written. There is one example, outer slice and head.
struct StepArgs {
  Rule rule;
  DType dtype;
  int64_t entries;
  int64_t width;
  Side source;  // Without winners. If it has ids, those of entries with a target are in range.
  Side target;
  const void* x;
  void* table;
  // The rest is in the accumulation type, or none.
  const void* weights;   // [entries]
  const void* settings;  // a Settings of rows/optimizer_rules.h
  const void* decay;     // one number: the share of a parameter that a step takes off
  void* means;           // like the table
  void* squares;         // like the table, or [rows]; for kSquareNorm [entries], all zero
  // For half precision. Without it, new values are rounded to the nearest.
  const struct NoiseOrigin* noise_origin;
};

// offsets[r] = min(counts[0] + ... + counts[r - 1], entries), and -1 after a negative count.
struct OffsetsArgs {
  IndexArray counts;
  int64_t rows;
  int64_t entries;
  void* offsets;  // [rows + 1]
  bool offsets_are_64_bit;
};

}  // namespace jaxops::rows
