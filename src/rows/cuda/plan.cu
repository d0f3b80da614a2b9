// Every size heuristic of the copy and reduction kernels, as tuned on an H100. A plan depends on
// shapes alone, not on the device, so the order of a sum does too.
#include "rows/cuda/plan.cuh"

namespace jaxops::rows {
namespace {

// A warp's worth of 16-byte vectors: wider rows are split among blocks.
constexpr int kMaxLanes = 32;
constexpr int kMostUnevenLanes = kBlockSize / 3;
constexpr int kMinTileSize = 32;
// Small calls shrink their tiles until there are about four blocks for each multiprocessor.
constexpr int kBlocksToFillDevice = 512;

Columns SplitColumns(const Shape& shape, int vector_size, int64_t span, int lanes) {
  const int64_t total = shape.outer * shape.row_size() / vector_size;
  // Counts that are too large stay too large, for the launch to refuse.
  const uint32_t chunks_per_span = Min<int64_t>(CeilDiv(span, lanes), UINT32_MAX);
  const uint32_t chunks = Min<int64_t>(chunks_per_span * (total / span), UINT32_MAX);
  return {.vector_size = vector_size,
          .lanes = lanes,
          .groups = kBlockSize / lanes,
          .span = span,
          .chunks_per_span = chunks_per_span,
          .chunks = chunks,
          .group_of_thread = FastDivisor(lanes),
          .span_of_chunk = FastDivisor(chunks_per_span),
          .outer_of_element = FastDivisor(shape.row_size()),
          .outer_of_span = FastDivisor(shape.heads)};
}

// The most even split of `columns` into chunks of at most `most`.
int EvenLanes(int64_t columns, int64_t most) { return CeilDiv(columns, CeilDiv(columns, most)); }

bool HasWinners(const MapArgs& args) {
  return args.source.winners || args.target.winners || args.out_winners;
}

bool HasOffsets(const Side& side) { return side.addressing == Addressing::kOffsets; }

// With fewer steps, a block is better filled with columns from several outer slices.
bool SuitsScalarKernels(const MapArgs& args, int64_t steps) {
  return args.shape.row_size() == 1 && steps >= kBlockSize && !HasWinners(args);
}

// A source that is read many times over and does not fit in L2 is walked in slices of columns that
// do, down to one cache line. That repeats the staging, so it is not done where staging gathers
// weights or winners, nor by offsets: skewed bags and graphs keep their popular rows cached anyway.
int MostLanes(const MapArgs& args, int vector_size) {
  // Data that every multiprocessor reads is held in both halves of the 50 MB cache.
  constexpr int64_t kCacheBytes = 24 << 20, kLineBytes = 128, kLeastReuse = 8;
  const int64_t rows = args.source.rows, row_bytes = args.shape.row_size() * ByteWidth(args.dtype);
  // Chunks of such a row would start inside each other's lines.
  if (row_bytes % kLineBytes != 0 && HasOffsets(args.target) &&
      args.shape.row_size() <= kMostUnevenLanes * vector_size)
    return kMostUnevenLanes;
  const bool would_gain = args.shape.entries >= kLeastReuse * rows &&
                          rows * row_bytes > kCacheBytes && rows * kLineBytes <= 2 * kCacheBytes;
  const bool is_cheap = row_bytes % kLineBytes == 0 && !args.weights && !HasWinners(args);
  if (!would_gain || !is_cheap || HasOffsets(args.source) || HasOffsets(args.target)) {
    return kMaxLanes;
  }
  const int64_t slice_bytes = rows * 2 * kLineBytes <= kCacheBytes ? 2 * kLineBytes : kLineBytes;
  return Min<int64_t>(slice_bytes / (vector_size * ByteWidth(args.dtype)), kMaxLanes);
}

Columns PlanColumns(const MapArgs& args, int vector_size, int64_t steps, bool is_scalar) {
  const Shape& shape = args.shape;
  const int64_t in_row = shape.row_size() / vector_size;
  const bool weights_vary = args.weights && (shape.heads > 1 || args.weights_vary_by_outer);
  const int64_t span = weights_vary ? shape.width / vector_size : shape.outer * in_row;
  // Outer slices lie far apart, so a chunk crosses them only if one alone cannot occupy a block.
  const int64_t wanted = Min(span, Max(in_row, kMaxTileSize / Max<int64_t>(steps, 1)));
  const int most = steps < kMinTileSize ? kBlockSize : MostLanes(args, vector_size);
  return SplitColumns(shape, vector_size, span, is_scalar ? 1 : EvenLanes(wanted, most));
}

Plan PlanBlocks(const MapArgs& args, int vector_size, int64_t steps, int steps_per_group,
                int64_t most_tiles, bool is_scalar) {
  Plan plan = {.columns = PlanColumns(args, vector_size, steps, is_scalar), .is_scalar = is_scalar};
  const int groups = plan.columns.groups;
  // Scalars that are looked up need the cache that a larger tile would take.
  const bool has_ids = args.order.entries || (args.source.index && !HasOffsets(args.source));
  const int largest = is_scalar && !has_ids ? kMaxScalarTileSize : kMaxTileSize;
  const int64_t preferred =
      Clamp(steps * plan.columns.chunks / kBlocksToFillDevice, groups * kLongestBatch,
            is_scalar ? largest : groups * steps_per_group);
  const int64_t batches = CeilDiv(Max(preferred, CeilDiv(steps, most_tiles)), kLongestBatch);
  plan.tiles.size = Clamp(batches * kLongestBatch, kMinTileSize, largest);
  plan.tiles.count = CeilDiv(steps, plan.tiles.size);
  // Blocks that run together should share a slice of the source, which then stays in the cache.
  plan.tiles_vary_fastest = args.shape.outer > 1 || MostLanes(args, vector_size) < kMaxLanes;
  plan.slower_of_block =
      FastDivisor(plan.tiles_vary_fastest ? plan.tiles.count : plan.columns.chunks);
  return plan;
}

int64_t MostTiles(const Workspace& workspace, int64_t bytes_per_edge) {
  const int64_t overhead = 3 * Workspace::kAlignment + 2 * sizeof(Edge);
  return 1 + Max<int64_t>(workspace.bytes_left() - overhead, 0) / bytes_per_edge;
}

Status PlanEdges(bool rows_are_steps, Workspace& workspace, Plan& plan) {
  plan.tiles.rows_are_steps = rows_are_steps;
  // A block's own search delays it by a few microseconds. A launch that finds all edges at once
  // costs about seven, which pays when there are several rounds of blocks.
  plan.tiles.edges_are_stored = rows_are_steps && plan.blocks() > 6 * kBlocksToFillDevice;
  return workspace.Take(plan.tiles.count + 1, plan.tiles.edges);
}

}  // namespace

Status PlanCopy(const MapArgs& args, int vector_size, Workspace& workspace, Plan& plan) {
  // Small tiles keep the writes of all blocks close together. An overwrite's are scattered anyway.
  const bool overwrites = args.operation == Operation::kOverwrite;
  const int steps_per_group = overwrites ? 32 : 8;
  const bool is_repeat = HasOffsets(args.source);
  const int64_t steps = args.shape.entries + (is_repeat ? args.source.rows : 0);
  plan = PlanBlocks(args, vector_size, steps, steps_per_group,
                    is_repeat ? MostTiles(workspace, sizeof(Edge)) : INT32_MAX,
                    SuitsScalarKernels(args, steps) && !overwrites);
  return is_repeat ? PlanEdges(true, workspace, plan) : Status::Ok();
}

Status PlanReduction(const MapArgs& args, int vector_size, int partial_bytes, Workspace& workspace,
                     Plan& plan) {
  const Shape& shape = args.shape;
  // Lookups mostly hit the cache and finish quickly, so larger tiles pay by spreading the latency
  // of staging, unless staged weights would leave too little of the cache.
  const bool is_plain_bag = args.source.index && HasOffsets(args.target) && !args.weights;
  const int steps_per_group = is_plain_bag ? 256 : 128;
  // An update in place must cost no more than its entries, and the scalar kernel visits every row.
  const bool is_in_place = args.operation == Operation::kAddTo;
  const bool is_scalar = SuitsScalarKernels(args, shape.entries + args.target.rows) &&
                         !(is_in_place && args.target.rows > shape.entries);
  const bool rows_are_steps = is_scalar || !is_in_place || HasOffsets(args.target);
  const int64_t steps = shape.entries + (rows_are_steps ? args.target.rows : 0);
  const int64_t columns = shape.outer * shape.row_size() / vector_size;
  plan = PlanBlocks(args, vector_size, steps, steps_per_group,
                    MostTiles(workspace, sizeof(Edge) + 2 * columns * partial_bytes), is_scalar);
  return PlanEdges(rows_are_steps, workspace, plan);
}

Columns PlanJoin(const MapArgs& args, int vector_size) {
  // Few lanes make many groups, which share the work of a row that spans hundreds of tiles.
  constexpr int kJoinLanes = 8;
  const int64_t columns = args.shape.outer * args.shape.row_size() / vector_size;
  return SplitColumns(args.shape, vector_size, columns, EvenLanes(columns, kJoinLanes));
}

}  // namespace jaxops::rows
