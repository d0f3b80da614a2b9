"""The loss and gradient of programs with gathers and sums, as they stand and under `accelerate`.

To add a row, write its program in `sum_programs/`, and give it a line in `ROWS`.
"""

from functools import partial

from benchmarks import public_shapes
from benchmarks.public_shapes import Row
from benchmarks.sum_programs import graphs, lookups, simulations
from benchmarks.workload import Workload

_CITATIONS = 169_343, 2_332_486, 128  # the nodes, edges and width of ogbn-arxiv
_GLOBE = 40_962, 327_660, 512  # those of GraphCast's mesh
_VOCABULARY = 128_256, 4096, 32_768
_HASH_GRID = 2**18, 16, 2**19
_GRAPH = "{:,} x {:,} x {}"

# XLA rounds each partial sum of half precision, so its own result is no reference.
_HalfRow = partial(Row, tolerance=2e-2, is_checked_in_float32=True)

ROWS = {
    "X1": Row(f"GCN, {_GRAPH}", graphs.gcn, _CITATIONS, must=2.6, goal=3.3),
    "X2": Row(f"Sum by sorted ids, {_GRAPH}", graphs.sorted_sum, _CITATIONS, must=1.15, goal=1.5),
    "X3": Row(f"GAT, {_GRAPH}", graphs.gat, _CITATIONS, must=3, goal=4),
    "X4": Row(
        f"Graph transformer, {_GRAPH}, {{}} heads",
        graphs.graph_transformer,
        (*_CITATIONS, 8),
        must=1.7,
        goal=2.5,
    ),
    "X5": Row(
        f"Maximum of neighbours, {_GRAPH}", graphs.max_aggregation, _CITATIONS, must=3, goal=4.5
    ),
    "X6": Row(
        f"Graph network, {_GRAPH}, {{}} graphs",
        graphs.graph_network,
        (100_000, 600_000, 128, 2),
        must=1.7,
        goal=2.4,
    ),
    "X7": _HalfRow(
        f"bfloat16 GraphCast layers, {_GRAPH}", graphs.graphcast_processor, _GLOBE, must=2.3, goal=3
    ),
    "X8": _HalfRow(
        f"bfloat16 sums in `custom_vjp`, {_GRAPH}",
        graphs.paired_custom_rules,
        _GLOBE,
        must=2,
        goal=4,
    ),
    "X9": Row(f"`BCOO @ x`, {_GRAPH}", graphs.sparse_product, _CITATIONS, must=1.7, goal=2.4),
    "X10": Row(
        f"Diffusion by `cg`, {_GRAPH}", graphs.implicit_diffusion, _CITATIONS, must=1.7, goal=2.4
    ),
    "X11": Row(
        f"Equivariant forces, {_GRAPH}",
        simulations.equivariant_forces,
        (4096, 200_000, 128),
        must=1.15,
        goal=2,
    ),
    "X12": Row(
        "`bincount` of {:,} weights into {}",
        simulations.weighted_histogram,
        (2**24, 256),
        must=5,
        goal=25,
    ),
    "X13": Row(
        "bfloat16 `one_hot @ table`, {:,} x {:,}, {:,} ids",
        lookups.one_hot_embedding,
        _VOCABULARY,
        must=35,
        goal=60,
        tolerance=2e-2,
    ),
    "X14": Row(
        "Padded bags, {:,} x {}, {:,} bags of {}",
        lookups.padded_bags,
        (4_000_000, 128, 16_384, 100),
        must=4.5,
        goal=6.5,
    ),
    "X15": Row(
        "bfloat16 lookup, {:,} x {:,}, {:,} ids",
        lookups.token_embedding,
        _VOCABULARY,
        must=2.9,
        goal=3.6,
        tolerance=2e-2,
        reference=lookups.one_hot_embedding,
    ),
    "X16": _HalfRow(
        "float16 hash grid, {:,} points, {} levels of {:,}",
        simulations.half_hash_grid,
        _HASH_GRID,
        must=6,
        goal=15,
    ),
    "X17": _HalfRow(
        "bfloat16 neighbours, {} x {:,} x {}, {} each",
        lookups.nearest_neighbours,
        (32, 1024, 64, 20),
        must=5,
        goal=7,
    ),
    "X18": Row(
        "Hash grid, {:,} points, {} levels of {:,}",
        simulations.hash_grid,
        _HASH_GRID,
        must=0.95,
        goal=1.2,
    ),
    "X19": Row(
        "{:,} particles in {}^3 cells",
        simulations.particle_in_cell,
        (2**22, 128),
        must=0.95,
        goal=1.2,
    ),
    "X20": Row("{}^3 finite elements", simulations.finite_elements, (100,), must=0.95, goal=1.2),
    "X21": Row(
        "`repeat` of {:,} x {} to {:,} rows",
        lookups.repeated_rows,
        (4096, 128, 2_000_000),
        must=0.95,
        goal=1.2,
    ),
}


def workloads() -> list[Workload]:
    return public_shapes.workloads_of(ROWS, "sums")
