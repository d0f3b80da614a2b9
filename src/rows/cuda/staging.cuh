// A tile's entries in shared memory. One thread resolves an entry's ids, once; the lanes that move
// its row then need only a pointer and a byte of flags.
#pragma once

#include "cuda/numeric.cuh"
#include "rows/cuda/plan.cuh"

namespace jaxops::rows {

// An entry's flags fit in a byte. Each is repeated through the word, so that the flags of four
// entries can be merged and tested without shifting them.
enum Flag : uint32_t {
  kPresent = 0x01010101,
  kInvalid = 0x02020202,
  kEndsRow = 0x04040404,
};

// The flags of an entry that reads row `source`, which is negative if it is absent.
__device__ inline uint32_t FlagsOfSource(const MapArgs& args, int64_t source) {
  if (source >= 0) return kPresent;
  return args.strict && source == kOutOfRange ? kInvalid : 0;
}

template <typename T>
struct Source {
  int64_t entry;
  int64_t row;    // negative if the entry is absent
  Wide<T> scale;  // its weight over its row's divisor
};

// Calls use(i, source, load(row, i)) for the `count` entries from place `first` on, across the
// block; an absent entry loads row 0. Each step goes through a whole batch before the next, which
// depends on it, so that its loads are in flight together.
template <typename T, bool kMayBeScaled, typename Load, typename Use>
__device__ void ForEachSource(const MapArgs& args, const Lane& lane, int64_t first, int count,
                              Load load, Use use) {
  constexpr int kBatch = 4;
  const auto each = [](auto step) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) step(k);
  };
  const auto* weights = static_cast<const Wide<T>*>(kMayBeScaled ? args.weights : nullptr);
  const auto* divisors = static_cast<const Wide<T>*>(kMayBeScaled ? args.source.divisors : nullptr);
#pragma unroll 1
  for (int slot = threadIdx.x; slot < count; slot += kBatch * kBlockSize) {
    Source<T> batch[kBatch];
    LoadedIndex ids[kBatch];
    each([&](int k) { batch[k] = {first + Min(slot + k * kBlockSize, count - 1), 0, 1}; });
    unsigned absent = 0;  // a bit for each of the batch
    if (args.order.entries) {
      each([&](int k) { ids[k] = args.order.entries.Load(batch[k].entry); });
      each([&](int k) {
        const Order::Item item = args.order.Decode(ids[k], args.shape.entries);
        batch[k].entry = Max<int64_t>(item.entry, 0), absent |= !item.is_present << k;
      });
    }
    if (weights) {
      each([&](int k) {
        batch[k].scale = weights[batch[k].entry * args.shape.heads + lane.weight_offset];
      });
    }
    if (args.source.index) {
      each([&](int k) { ids[k] = args.source.index.Load(batch[k].entry); });
      each([&](int k) { batch[k].row = args.source.RowOfId(ids[k]); });
    } else {
      each([&](int k) { batch[k].row = batch[k].entry; });
    }
    if (__builtin_expect(absent != 0, false)) {
      each([&](int k) { batch[k].row = absent >> k & 1 ? kSkipped : batch[k].row; });
    }
    decltype(load(0, 0)) loaded[kBatch];
    each([&](int k) {
      loaded[k] = load(Max<int64_t>(batch[k].row, 0), Min(slot + k * kBlockSize, count - 1));
    });
    if constexpr (kIsFloat<T>) {
      if (divisors) {
        Wide<T> counts[kBatch];
        each([&](int k) { counts[k] = divisors[Max<int64_t>(batch[k].row, 0)]; });
        each([&](int k) { batch[k].scale = DivideByCount(batch[k].scale, counts[k]); });
      }
    }
    each([&](int k) {
      if (slot + k * kBlockSize < count) use(slot + k * kBlockSize, batch[k], loaded[k]);
    });
  }
}

// The value of target `row` when it has no entries.
template <typename T>
__device__ T FillOf(const MapArgs& args, int64_t row) {
  if (args.last_offset_sign && __ldg(args.last_offset_sign) < 0) return Invalid<T>();
  if (!args.fill) return static_cast<T>(Wide<T>{0});
  return __ldg(static_cast<const T*>(args.fill) + args.target.example_of_row.Divide(row));
}

// What a kernel stages besides sources, targets and flags.
enum class Note { kNone, kScale, kEntry, kEntryAndWinners };

template <typename T, Note kNote>
struct Stage {
  using NoteType = std::conditional_t<kNote == Note::kScale, Wide<T>, int32_t>;
  static constexpr int kWinnersBytes = kNote == Note::kEntryAndWinners ? sizeof(int32_t*) : 0;
  static constexpr int kNoteBytes = kNote == Note::kNone ? 0 : sizeof(NoteType);
  static constexpr int kBytesPerEntry =
      sizeof(T*) + sizeof(int64_t) + kWinnersBytes + kNoteBytes + 1;

  const T** sources;
  int64_t* targets;  // negative where there is none
  const int32_t** winners;
  NoteType* notes;
  uint8_t* flags;

  // `tile_size` is a multiple of 8, which keeps every array aligned.
  __device__ Stage(char* memory, int tile_size)
      : sources(reinterpret_cast<const T**>(memory)),
        targets(reinterpret_cast<int64_t*>(sources + tile_size)),
        winners(reinterpret_cast<const int32_t**>(targets + tile_size)),
        notes(reinterpret_cast<NoteType*>(winners + (kWinnersBytes ? tile_size : 0))),
        flags(reinterpret_cast<uint8_t*>(notes + (kNoteBytes ? tile_size : 0))) {}

  __device__ void Set(const MapArgs& args, int i, Source<T> source, int64_t target,
                      uint32_t more_flags) const {
    if (source.row < 0) return SetAbsent(args, i, FlagsOfSource(args, source.row) | more_flags);
    const int64_t offset = args.source.Locate(source.row);
    flags[i] = static_cast<uint8_t>(kPresent | more_flags);
    sources[i] = static_cast<const T*>(args.x) + offset;
    if constexpr (kNote == Note::kScale) {
      notes[i] = source.scale;
    } else if constexpr (kNote != Note::kNone) {
      notes[i] = args.shape.WithinExample(source.entry);
    }
    if constexpr (kNote == Note::kEntryAndWinners) {
      winners[i] = args.source.winners ? args.source.winners + offset
                                       : args.target.winners + args.target.Locate(target);
    }
  }

  // Points at the first row, so that a batch can be loaded without a test of each entry.
  __device__ void SetAbsent(const MapArgs& args, int i, uint32_t own_flags) const {
    flags[i] = own_flags;
    sources[i] = static_cast<const T*>(args.x);
    if constexpr (kNote == Note::kEntryAndWinners) {
      winners[i] = args.source.winners ? args.source.winners : args.target.winners;
      notes[i] = -2;  // no winner's number
    }
  }

  // Fills the last batch up with absent entries.
  __device__ void Pad(const MapArgs& args, int entries) const {
    if (threadIdx.x < (-entries & (kLongestBatch - 1))) SetAbsent(args, entries + threadIdx.x, 0);
  }
};

// `kLength` consecutive staged entries, from a multiple of that length on.
template <int kLength>
struct Batch {
  int first;
  struct alignas(kLength) {
    uint32_t words[kLength / 4];
  } packed;

  __device__ Batch(const uint8_t* flags, int first)
      : first(first), packed(*reinterpret_cast<const decltype(packed)*>(flags + first)) {}

  __device__ uint32_t flags(int k) const { return packed.words[k / 4] & 0xffu << k % 4 * 8; }
  __device__ bool is_present(int k) const { return flags(k) & kPresent; }
};

}  // namespace jaxops::rows
