"""`x[ids] @ w` as `(x @ w)[ids]`, where rows are fewer than ids.

The product of a concatenation is the sum of its parts' products, each with its own rows of `w`.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, Value, broadcast_source
from jaxops._src.core.sharding import device_count
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, dots, factors, fusion, rates
from jaxops._src.programs.sums.accesses import FLOATS, Access, Shape, why_nothing_collides
from jaxops._src.programs.sums.chains import access_or_none, fill_of
from jaxops._src.programs.sums.dots import Labels
from jaxops._src.programs.sums.row_products import GatheredProduct, Part, multiply

# A product that is this many times as long as the row costs more to gather than to compute again.
_MOST_GROWTH = 4
_LONGEST_PATH = 8  # of casts and joins. A dense network joins each layer to all before it.


class GatheredProductRule:
    sites = frozenset({"dot_general", "reduce_sum"})

    def match(self, site: Equation, graph: Graph) -> Match[GatheredProduct] | None:
        is_dot = site.name == "dot_general"
        for rows, weights in dots.both_orders(site) if is_dot else _as_dot(site, graph):
            if found := _match(site, rows, weights, graph):
                return found
        return None

    def cost(self, plan: GatheredProduct, settings: Settings) -> Gain:
        speed = rates.rates_for(settings, plan.weights.dtype)
        times = [_times(plan, part, speed) for part in plan.parts if part.access]
        xla, ours = map(sum, zip(*times, strict=True))
        gain = rates.gain_from("as a product for each row", xla, ours + speed.overhead_us)
        return costs.within_memory(gain._replace(added_bytes=_added_bytes(plan)), settings)

    def emit(
        self, plan: GatheredProduct, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        plan = plan._replace(avoids_scatters=settings.reproducible)
        return [multiply(plan, settings, rewrite, *operands)]


def _before_casts(value: Value) -> list[Value]:
    """What `value` is a cast of, and each cast in turn."""
    values = [value]
    while (cast := values[0].producer) and cast.name == "convert_element_type":
        if why_pinned(cast) or cast.operands[0].aval.dtype not in FLOATS:
            break
        values.insert(0, cast.operands[0])
    return values


def _as_dot(site: Equation, graph: Graph) -> Iterator[tuple[dots.Operand, dots.Operand]]:
    """`(rows * weights).sum(axes)`, where the weights are a broadcast."""
    if (reduction := factors.reduction_of_gathered(site, graph)) is None:
        return
    terms = _before_casts(site.operands[0])
    product = terms[0].producer
    if product is None or product.name != "mul" or why_pinned(product):
        return
    is_widened = all(factors.is_widening(cast.producer) for cast in terms[1:] if cast.producer)
    is_plain = all(operand.aval.dtype == terms[0].aval.dtype for operand in product.operands)
    if not (is_widened and is_plain) or fusion.is_written_out(terms[0], graph):
        return
    order = sorted(range(len(reduction.shape)), key=lambda axis: axis in reduction.summed)
    labels = tuple(np.argsort(order).tolist())
    for rows, spread in (product.operands, product.operands[::-1]):
        weights, axes = broadcast_source(spread)
        sizes = dict(zip(axes, weights.aval.shape, strict=True))
        is_whole = all(sizes.get(axis) == reduction.shape[axis] != 1 for axis in reduction.summed)
        if is_whole and rows.aval.shape == reduction.shape:
            varying = tuple(labels[axis] for axis, size in sizes.items() if size != 1)
            yield dots.Operand(rows, labels), dots.Operand(weights, varying)


def _match(
    site: Equation, rows: dots.Operand, weights: dots.Operand, graph: Graph
) -> Match[GatheredProduct] | None:
    whole = _before_casts(rows.value)
    source = whole[0].producer
    if source is None or source.name not in ("gather", "concatenate", "reshape"):
        return None
    result = site.results[0].aval
    is_dot = site.name == "dot_general"
    contracted = [axis for axis, label in enumerate(rows.labels) if label >= result.ndim]
    if not contracted or why_pinned(source) or (is_dot and not dots.is_plain(site)):
        return None
    is_joined = source.name == "concatenate"
    axis = source.params["dimension"] if is_joined else contracted[0]
    if axis not in contracted:
        return None

    parts = []
    operands = [weights.value]
    labels = rows.labels, weights.labels
    dtype = dots.working_dtype(site) if is_dot else weights.value.aval.dtype
    for path in _pieces(whole, axis):
        piece = path[0]
        gathered = _before_reshape(path[0]) + path
        gather = gathered[0].producer
        access = gather and _row_access(gather, piece.aval.shape)
        if gather and access and _is_movable(access, *labels, result):
            is_needed = _is_needed_elsewhere(gathered, graph)
            dtypes = *_dtypes(gathered), dtype
            part = Part(piece.aval.shape[axis], dtypes, access, fill_of(gather), is_needed)
            operands += gather.operands
        else:
            part = Part(piece.aval.shape[axis], (*_dtypes(path), dtype))
            operands.append(path[0])
        parts.append(part)
    if not any(part.access for part in parts):
        return None
    # An elementwise product is never rounded as a matrix unit's operands are.
    precision = site.params["precision"] if is_dot else (lax.Precision.HIGHEST,) * 2
    sizes = dict(zip(rows.labels, rows.value.aval.shape, strict=True))
    shape = weights.value.aval.shape if is_dot else tuple(map(sizes.__getitem__, weights.labels))
    weight_type = ShapedArray(shape, dtype)
    plan = GatheredProduct(tuple(parts), axis, *labels, weight_type, precision, result)
    return Match(plan, operands)


def _pieces(path: list[Value], axis: int) -> Iterator[list[Value]]:
    """What `path[0]` joins along that axis, each with the values from it to the end of `path`."""
    pending = [path]
    while pending:
        path = pending.pop()
        join = path[0].producer
        is_join = join and join.name == "concatenate" and join.params["dimension"] == axis
        if join and is_join and not why_pinned(join) and len(path) <= _LONGEST_PATH:
            pending += [_before_casts(piece) + path for piece in reversed(join.operands)]
        else:
            yield path


def _dtypes(path: Sequence[Value]) -> tuple[np.dtype, ...]:
    return tuple(value.aval.dtype for value in path)


def _before_reshape(value: Value) -> list[Value]:
    """As `_before_casts`, of what it is a reshape of, if it is one."""
    move = value.producer
    if move is None or move.name != "reshape" or move.params["dimensions"] is not None:
        return []
    return [] if why_pinned(move) else _before_casts(move.operands[0])


def _row_access(gather: Equation, shape: Shape) -> Access | None:
    """Of a gather by one coordinate, as if its result had `shape`."""
    if gather.name != "gather" or why_pinned(gather) or why_nothing_collides(gather):
        return None
    if (access := access_or_none(gather)) is None or len(access.id_axes) != 1:
        return None
    table, values = access.table, access.values
    if (len(table.outer), len(table.width)) != (len(values.outer), len(values.width)):
        return None
    if shape == values.shape:
        return access

    # The entries and the width may each be cut anew.
    first = len(values.examples + values.outer)
    ends = [end for end in range(first + 1, len(shape)) if math.prod(shape[end:]) == access.width]
    are_in_order = all(list(array.order) == sorted(array.order) for array in (table, values))
    if not (ends and are_in_order and shape[:first] == values.shape[:first]):
        return None
    rows, width = tuple(range(first, ends[0])), tuple(range(ends[0], len(shape)))
    table_shape = table.shape[: first + 1] + shape[ends[0] :]
    return access._replace(
        table=table._replace(shape=table_shape, width=tuple(range(first + 1, len(table_shape)))),
        values=values._replace(shape=shape, rows=rows, width=width),
        id_order=tuple(range(len(values.examples + rows) + 1)),
    )


def _is_movable(
    access: Access, row_labels: Labels, weight_labels: Labels, result: ShapedArray
) -> bool:
    """Whether it has more ids than rows, and all its entries meet the same weights."""
    values = access.values
    is_kept = all(row_labels[axis] < result.ndim for axis in values.examples + values.rows)
    shares_weights = all(row_labels[axis] not in weight_labels for axis in values.rows)
    is_short = result.size <= _MOST_GROWTH * math.prod(values.shape)
    return is_kept and shares_weights and is_short and access.row_sizes[0] < access.entries


def _is_needed_elsewhere(path: Sequence[Value], graph: Graph) -> bool:
    """Other than by a product, which this rule may take too."""
    steps = {value.producer for value in path}
    users = {user for value in path for user in graph.users[value]} - steps
    is_result = any(value in graph.results for value in path)
    return is_result or any(user.name not in ("dot_general", "mul") for user in users)


def _times(plan: GatheredProduct, part: Part, speed: rates.Rates) -> tuple[float, float]:
    """XLA's and ours, for a gathered part's value with its gradient, on one device."""
    assert part.access is not None
    devices = device_count([plan.result])
    # Where the devices divide an example's entries, each of them multiplies all of its rows.
    repeats = devices // math.gcd(devices, part.access.table.size(part.access.table.examples))
    share = _share_of_rows(part) * repeats
    sizes = dict(zip(plan.weight_labels, plan.weights.shape, strict=True))
    columns = math.prod(size for label, size in sizes.items() if label not in plan.row_labels)
    rows_bytes = _bytes_of(plan, part)
    products = 3 * 2 * rows_bytes / plan.weights.dtype.itemsize * columns / speed.flops_per_us
    # The rows are gathered, written and read twice. Their cotangents are written, read and added.
    # With one column, XLA fuses most of that.
    passes = 3 if part.is_needed_elsewhere or columns == 1 else 7
    xla = products + passes * rows_bytes / speed.bytes_per_us
    moved = share * (6 * rows_bytes + 4 * _wide_bytes(plan)) + 2 * _wide_bytes(plan)
    return xla / devices, (share * products + moved / speed.bytes_per_us) / devices


def _share_of_rows(part: Part) -> float:
    assert part.access is not None
    return part.access.row_sizes[0] / part.access.entries


def _bytes_of(plan: GatheredProduct, part: Part) -> int:
    """As the product reads it."""
    assert part.access is not None
    return math.prod(part.access.values.shape) * plan.weights.dtype.itemsize


def _wide_bytes(plan: GatheredProduct) -> int:
    return plan.result.size * accumulation_dtype(plan.result.dtype).itemsize


def _added_bytes(plan: GatheredProduct) -> int:
    """The rows' products and a masked table take the place of the gathered rows, and of their
    cotangents. A half-precision result, or its cotangent, may also be held wide."""
    added = float(_wide_bytes(plan) if plan.result.dtype.itemsize == 2 else 0)
    for part in plan.parts:
        if part.access:
            added += _share_of_rows(part) * (_bytes_of(plan, part) + _wide_bytes(plan))
            added -= 0 if part.is_needed_elsewhere else 2 * _bytes_of(plan, part)
    return max(int(added), 0)


RULE = GatheredProductRule()
