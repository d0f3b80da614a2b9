// The row engine's FFI handlers. The other end is jaxops/_src/primitives/rows/ffi.py.
//
// Sizes come from the buffers, so that symbolic shapes can be exported.
#pragma once

#include <array>
#include <vector>

#include "ffi/buffers.h"
#include "ffi/target.h"
#include "rows/contract.h"

namespace jaxops::rows {

struct SideAttributes {
  Addressing addressing;
  bool skips;
  int64_t skip;
  bool wrap;

  void ForEachField(auto visit) {
    visit("addressing", addressing, Addressing::kOffsets);
    visit("skips", skips);
    visit("skip", skip);
    visit("wrap", wrap);
  }
};

struct DotAttributes {
  SideAttributes source, target;

  void ForEachField(auto visit) {
    visit("source", source);
    visit("target", target);
  }
};

struct MapAttributes : DotAttributes {
  Operation operation;
  bool strict;
  bool order_wraps;

  void ForEachField(auto visit) {
    DotAttributes::ForEachField(visit);
    visit("operation", operation, Operation::kMin);
    visit("strict", strict);
    visit("order_wraps", order_wraps);
  }
};

struct DuplicatesAttributes {
  SideAttributes side;

  void ForEachField(auto visit) { visit("side", side); }
};

struct SortAttributes {
  bool wrap;

  void ForEachField(auto visit) { visit("wrap", wrap); }
};

struct StepAttributes {
  Rule rule;

  void ForEachField(auto visit) { visit("rule", rule, Rule::kSquareNorm); }
};

// An array is [examples, outer, example_rows, heads, width], or [rows, width] if the rest are 1.
inline std::array<int64_t, 5> SizesOf(const Buffer& array) {
  const auto sizes = array.dimensions();
  if (sizes.size() == 2) return {1, 1, sizes[0], 1, sizes[1]};
  return {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
}

inline Status ToSide(const SideAttributes& attributes, const Buffer& array, const Buffer& index,
                     const Buffer& divisors, Side& side) {
  if (array.dimensions().size() != 2) JAXOPS_TRY(CheckRank(array, 5));
  const auto sizes = SizesOf(array);
  side = {.addressing = attributes.addressing,
          .rows = sizes[0] * sizes[2],
          .example_rows = sizes[2],
          .example_of_row = FastDivisor(sizes[2]),
          .example_gap = sizes[0] > 1 ? (sizes[1] - 1) * sizes[2] : 0,
          .row_size = sizes[3] * sizes[4],
          .skips = attributes.skips,
          .skip = attributes.skip,
          .wrap = attributes.wrap,
          .divisors = DataOrNull(divisors)};
  return ToIndexArray(index, side.index);
}

// Ids are [examples, example_entries]. Without any, one side has a row for each entry.
inline Shape ToShape(const Buffer& x, const Side& source, const Buffer& source_index,
                     const Side& target, const Buffer& target_index) {
  const auto sizes = SizesOf(x);
  const auto shape = [&](int64_t entries, int64_t example_entries) {
    return Shape{entries,  example_entries, FastDivisor(example_entries),
                 sizes[1], sizes[3],        sizes[4]};
  };
  for (const Buffer* ids : {&source_index, &target_index}) {
    if (ids->dimensions().size() == 2) return shape(ids->element_count(), ids->dimensions()[1]);
  }
  const Side& side = source.addressing == Addressing::kPosition ? source : target;
  return shape(side.rows, side.example_rows);
}

// `Backend` has a Context, which XLA supplies, and a Run for each of the contract's structs.
template <typename Backend>
struct Handlers {
  using Context = typename Backend::Context;

  // XLA breaks the alias when it passes a slice of a larger array without copying it.
  static Status StartFrom(Context context, const Buffer& base, const Buffer& out) {
    const void* data = DataOrNull(base);
    if (!data || data == out.untyped_data()) return Status::Ok();
    return Backend::Copy(out.untyped_data(), data, base.size_bytes(), context);
  }

  static Status Map(Context context, const MapAttributes& attributes, Buffer x, Buffer source_index,
                    Buffer source_divisors, Buffer source_winners, Buffer target_index,
                    Buffer target_divisors, Buffer target_winners, Buffer weights, Buffer fill,
                    Buffer base, Buffer order, Result out, Result out_winners, Result workspace) {
    MapArgs args = {.operation = attributes.operation,
                    .x = x.untyped_data(),
                    .weights = DataOrNull(weights),
                    .fill = DataOrNull(fill),
                    .strict = attributes.strict,
                    .out = out->untyped_data(),
                    .out_winners = DataOrNull<int32_t>(*out_winners),
                    .order = {.wraps = attributes.order_wraps}};
    JAXOPS_TRY(ToDType(x, args.dtype));
    JAXOPS_TRY(ToDType(weights, args.weight_dtype));
    JAXOPS_TRY(ToIndexArray(order, args.order.entries));
    JAXOPS_TRY(ToSide(attributes.source, x, source_index, source_divisors, args.source));
    JAXOPS_TRY(ToSide(attributes.target, *out, target_index, target_divisors, args.target));
    args.source.winners = DataOrNull<int32_t>(source_winners);
    args.target.winners = DataOrNull<int32_t>(target_winners);
    args.shape = ToShape(x, args.source, source_index, args.target, target_index);
    args.weights_vary_by_outer = args.weights && weights.dimensions()[0] > 1;
    if (args.weights && args.weight_dtype != WideDType(args.dtype) && !args.HasFeatureWeights()) {
      return Status::Error("these weights must have the accumulation type");
    }
    for (const Side& side : {args.source, args.target}) {
      if (args.strict && side.addressing == Addressing::kOffsets) {
        args.last_offset_sign = side.index.LowHalf(side.rows) + side.index.is_64_bit;
      }
    }
    JAXOPS_TRY(StartFrom(context, base, *out));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }

  static Status Dot(Context context, const DotAttributes& attributes, Buffer x, Buffer source_index,
                    Buffer source_divisors, Buffer y, Buffer target_index, Buffer target_divisors,
                    Result out) {
    DotArgs args = {.x = x.untyped_data(), .y = y.untyped_data(), .out = out->untyped_data()};
    JAXOPS_TRY(ToDType(x, args.dtype));
    JAXOPS_TRY(ToSide(attributes.source, x, source_index, source_divisors, args.source));
    JAXOPS_TRY(ToSide(attributes.target, y, target_index, target_divisors, args.target));
    args.shape = ToShape(x, args.source, source_index, args.target, target_index);
    return Backend::Run(args, context);
  }

  // `rows` is [rows, 0]: a size that may be symbolic.
  static Status Sort(Context context, const SortAttributes& attributes, Buffer ids, Buffer rows,
                     Result sorted_rows, Result order, Result workspace) {
    JAXOPS_TRY(CheckRank(rows, 2));
    SortArgs args = {.entries = static_cast<int64_t>(ids.element_count()),
                     .side = {.addressing = Addressing::kIndices,
                              .rows = rows.dimensions()[0],
                              .wrap = attributes.wrap},
                     .rows = sorted_rows->untyped_data(),
                     .order = order->untyped_data(),
                     .are_64_bit = order->element_type() == ffi::S64};
    JAXOPS_TRY(ToIndexArray(ids, args.side.index));
    if (args.entries == 0) return Status::Ok();
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }

  static Status Starts(Context context, const NoAttributes&, Buffer ids, Result starts) {
    StartsArgs args = {.entries = static_cast<int64_t>(ids.element_count()),
                       .rows = static_cast<int64_t>(starts->element_count()) - 1,
                       .starts = starts->untyped_data(),
                       .starts_are_64_bit = starts->element_type() == ffi::S64};
    JAXOPS_TRY(ToIndexArray(ids, args.ids));
    return Backend::Run(args, context);
  }

  // `rows` is [rows, 0]. The dtype of `out` says what it asks for.
  static Status Duplicates(Context context, const DuplicatesAttributes& attributes, Buffer ids,
                           Buffer rows, Buffer order, Result out, Result workspace) {
    const SideAttributes& side = attributes.side;
    JAXOPS_TRY(CheckRank(rows, 2));
    DuplicatesArgs args = {.entries = static_cast<int64_t>(ids.element_count()),
                           .side = {.addressing = Addressing::kIndices,
                                    .rows = rows.dimensions()[0],
                                    .skips = side.skips,
                                    .skip = side.skip,
                                    .wrap = side.wrap}};
    JAXOPS_TRY(ToIndexArray(order, args.order.entries));
    JAXOPS_TRY(ToIndexArray(ids, args.side.index));
    if (out->element_type() == ffi::PRED) {
      args.is_last = DataOrNull<bool>(*out);
    } else {
      args.counts = DataOrNull<int32_t>(*out);
    }
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }

  // `x` is [source rows, width]. For Rule::kSquareNorm the table is [rows, 0]. The source has ids,
  // offsets or neither.
  static Status Step(Context context, const StepAttributes& attributes, Buffer x, Buffer ids,
                     Buffer sources, Buffer offsets, Buffer weights, Buffer divisors,
                     Buffer settings, Buffer table, Buffer means, Buffer squares,
                     Buffer noise_origin, Buffer decay, Result new_table, Result new_means,
                     Result new_squares, Result workspace) {
    JAXOPS_TRY(CheckRank(x, 2));
    JAXOPS_TRY(CheckRank(table, 2));
    const bool has_offsets = offsets.element_count() > 0, has_ids = sources.element_count() > 0;
    StepArgs args = {.rule = attributes.rule,
                     .entries = static_cast<int64_t>(ids.element_count()),
                     .width = x.dimensions()[1],
                     .source = {.addressing = has_offsets ? Addressing::kOffsets
                                              : has_ids   ? Addressing::kIndices
                                                          : Addressing::kPosition,
                                .rows = x.dimensions()[0],
                                .divisors = DataOrNull(divisors)},
                     .target = {.addressing = Addressing::kIndices, .rows = table.dimensions()[0]},
                     .x = DataOrNull(x),
                     .table = DataOrNull(*new_table),
                     .weights = DataOrNull(weights),
                     .settings = DataOrNull(settings),
                     .decay = DataOrNull(decay),
                     .means = DataOrNull(*new_means),
                     .squares = DataOrNull(*new_squares),
                     .noise_origin = DataOrNull<NoiseOrigin>(noise_origin)};
    JAXOPS_TRY(ToDType(x, args.dtype));
    JAXOPS_TRY(ToIndexArray(ids, args.target.index));
    JAXOPS_TRY(ToIndexArray(has_offsets ? offsets : sources, args.source.index));
    JAXOPS_TRY(StartFrom(context, table, *new_table));
    JAXOPS_TRY(StartFrom(context, means, *new_means));
    JAXOPS_TRY(StartFrom(context, squares, *new_squares));
    if (!args.x || args.entries == 0 || args.target.rows == 0) return Status::Ok();
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }

  // `entries` is [entries, 0].
  static Status CountsToOffsets(Context context, const NoAttributes&, Buffer counts, Buffer entries,
                                Result offsets, Result workspace) {
    JAXOPS_TRY(CheckRank(entries, 2));
    OffsetsArgs args = {.rows = static_cast<int64_t>(counts.element_count()),
                        .entries = entries.dimensions()[0],
                        .offsets = offsets->untyped_data(),
                        .offsets_are_64_bit = offsets->element_type() == ffi::S64};
    JAXOPS_TRY(ToIndexArray(counts, args.counts));
    return Backend::Run(args, ToWorkspace(*workspace), context);
  }
};

template <typename Backend>
std::vector<Target> Targets() {
  using Rows = Handlers<Backend>;
  return {MakeTarget<Backend, Rows::Map>("jaxops_rows_map"),
          MakeTarget<Backend, Rows::Dot>("jaxops_rows_dot"),
          MakeTarget<Backend, Rows::Sort>("jaxops_rows_sort"),
          MakeTarget<Backend, Rows::Starts>("jaxops_rows_starts"),
          MakeTarget<Backend, Rows::Duplicates>("jaxops_rows_duplicates"),
          MakeTarget<Backend, Rows::Step>("jaxops_rows_step"),
          MakeTarget<Backend, Rows::CountsToOffsets>("jaxops_rows_offsets")};
}

}  // namespace jaxops::rows
