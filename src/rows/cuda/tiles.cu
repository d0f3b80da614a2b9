#include "rows/cuda/tiles.cuh"

namespace jaxops::rows {
namespace {

__global__ void FindEdges(Side side, int64_t entries, Tiles tiles) {
  const int64_t tile = GlobalThread();
  if (tile <= tiles.count) tiles.edges[tile] = FindEdge(side, entries, tiles, tile, ThreadSearch{});
}

}  // namespace

Status StoreEdges(const Side& side, int64_t entries, const Tiles& tiles, cudaStream_t stream) {
  if (!tiles.edges_are_stored) return Status::Ok();
  return Launch(FindEdges, {CeilDiv(tiles.count + 1, kBlockSize)}, stream, side, entries, tiles);
}

}  // namespace jaxops::rows
