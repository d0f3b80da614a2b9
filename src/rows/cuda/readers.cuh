// The ways to read an entry's source row. Load fetches a batch's entries, so that their
// loads are in flight together; Value gives element i of one of them, ready to be summed.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/vector.cuh"
#include "rows/cuda/staging.cuh"

namespace jaxops::rows {

template <typename T, int kSize, Note kStagedNote = Note::kNone>
struct PlainReader {
  static constexpr Note kNote = kStagedNote;
  static constexpr int kBatchLength = kLongestBatch;
  using Row = Vector<T, kSize>;

  template <int kLength>
  __device__ static void Load(const MapArgs&, const Lane& lane, const Stage<T, kNote>& stage,
                              const Batch<kLength>& batch, Row (&rows)[kLength]) {
    struct alignas(16) Sources {
      const T* of[kLength];
    };
    const Sources sources = *reinterpret_cast<const Sources*>(stage.sources + batch.first);
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      rows[k] = Row::Load(sources.of[k] + lane.source_offset);
    }
  }

  __device__ static Wide<T> Value(const Stage<T, kNote>&, int /*slot*/, const Row& row, int i) {
    return static_cast<Wide<T>>(row[i]);
  }
};

// Applies weights and the source's divisors.
template <typename T, int kSize>
struct ScaledReader : PlainReader<T, kSize, Note::kScale> {
  __device__ static Wide<T> Value(const Stage<T, Note::kScale>& stage, int slot,
                                  const Vector<T, kSize>& row, int i) {
    return stage.notes[slot] * static_cast<Wide<T>>(row[i]);
  }
};

// Admits only the elements that an entry won. It selects rather than multiplies: a loser adds
// nothing even to an infinite cotangent.
template <typename T, int kSize>
struct MaskedReader {
  static constexpr Note kNote = Note::kEntryAndWinners;
  static constexpr int kBatchLength = kLongestBatch / 2;
  struct Row {
    Vector<T, kSize> values;
    Vector<int32_t, kSize> winners;
  };

  template <int kLength>
  __device__ static void Load(const MapArgs& args, const Lane& lane, const Stage<T, kNote>& stage,
                              const Batch<kLength>& batch, Row (&rows)[kLength]) {
    const int64_t offset = args.source.winners ? lane.source_offset : lane.target_offset;
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      rows[k].winners = Vector<int32_t, kSize>::Load(stage.winners[batch.first + k] + offset);
    }
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      bool has_won = false;
#pragma unroll
      for (int i = 0; i < kSize; ++i) has_won |= rows[k].winners[i] == stage.notes[batch.first + k];
      // Most entries win nothing in a given vector, and then their values need not be read.
      rows[k].values = {};
      if (has_won) {
        rows[k].values =
            Vector<T, kSize>::Load(stage.sources[batch.first + k] + lane.source_offset);
      }
    }
  }

  __device__ static Wide<T> Value(const Stage<T, kNote>& stage, int slot, const Row& row, int i) {
    return row.winners[i] == stage.notes[slot] ? static_cast<Wide<T>>(row.values[i]) : 0;
  }
};

// Calls `function` with the std::type_identity of the reader that a sum or a copy needs.
template <typename T, int kSize, typename Function>
Status DispatchReader(const MapArgs& args, Function function) {
  if (args.source.winners || args.target.winners) {
    if constexpr (kIsFloat<T>) return function(std::type_identity<MaskedReader<T, kSize>>{});
    return Status::Error("integers have no derivatives");
  }
  if (args.weights || args.source.divisors) {
    return function(std::type_identity<ScaledReader<T, kSize>>{});
  }
  return function(std::type_identity<PlainReader<T, kSize>>{});
}

template <typename T, typename Function>
Status DispatchVectorSize(const MapArgs& args, Function function) {
  // Without weights, heads are only more columns.
  return cuda::DispatchVectorSize<T>(
      args.weights ? args.shape.width : args.shape.row_size(),
      {args.x, args.out, args.source.winners, args.target.winners, args.out_winners}, function);
}

}  // namespace jaxops::rows
