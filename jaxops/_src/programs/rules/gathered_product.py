"""`x[ids] @ w` as `(x @ w)[ids]`, where rows are fewer than ids.

The product of a concatenation is the sum of its parts' products, each with its own rows of `w`.
"""

import functools
import math
from collections.abc import Sequence

from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, dots, rates, respelling
from jaxops._src.programs.sums.accesses import FLOATS, Access, why_nothing_collides
from jaxops._src.programs.sums.chains import access_or_none, fill_of
from jaxops._src.programs.sums.dots import Labels
from jaxops._src.programs.sums.row_products import GatheredProduct, Part, multiply

# A product that is this many times as long as the row costs more to gather than to compute again.
_MOST_GROWTH = 4


class GatheredProductRule:
    sites = frozenset({"dot_general"})

    def match(self, site: Equation, graph: Graph) -> Match[GatheredProduct] | None:
        for rows, weights in dots.both_orders(site):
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
        product = functools.partial(multiply, plan, settings, rewrite)
        return [respelling.on_any_mesh(operands, function=product, result=plan.result)]


def _before_casts(value: Value) -> list[Value]:
    """What `value` is a cast of, and each cast in turn."""
    values = [value]
    while (cast := values[0].producer) and cast.name == "convert_element_type":
        if why_pinned(cast) or cast.operands[0].aval.dtype not in FLOATS:
            break
        values.insert(0, cast.operands[0])
    return values


def _match(
    site: Equation, rows: dots.Operand, weights: dots.Operand, graph: Graph
) -> Match[GatheredProduct] | None:
    whole = _before_casts(rows.value)
    source = whole[0].producer
    if source is None or source.name not in ("gather", "concatenate"):
        return None
    result = site.results[0].aval
    contracted = [axis for axis, label in enumerate(rows.labels) if label >= result.ndim]
    if not contracted or why_pinned(source) or not dots.is_plain(site):
        return None
    is_joined = source.name == "concatenate"
    axis = source.params["dimension"] if is_joined else contracted[0]
    if axis not in contracted:
        return None

    parts = []
    operands = [weights.value]
    labels = rows.labels, weights.labels
    for piece in source.operands if is_joined else whole[:1]:
        path = _before_casts(piece) + whole
        part = Part(piece.aval.shape[axis], tuple(value.aval.dtype for value in path))
        gather = path[0].producer
        if gather and (access := _movable_access(gather, *labels, result)):
            is_needed = any(_has_other_use(value, path, graph) for value in path)
            part = part._replace(access=access, fill=fill_of(gather), is_needed_elsewhere=is_needed)
            operands += gather.operands
        else:
            operands.append(path[0])
        parts.append(part)
    if not any(part.access for part in parts):
        return None
    precision = site.params["precision"]
    plan = GatheredProduct(tuple(parts), axis, *labels, weights.value.aval, precision, result)
    return Match(plan, operands)


def _movable_access(
    gather: Equation, row_labels: Labels, weight_labels: Labels, result: ShapedArray
) -> Access | None:
    """Of a gather with more ids than rows, whose entries all meet the same weights."""
    if gather.name != "gather" or why_pinned(gather) or why_nothing_collides(gather):
        return None
    if (access := access_or_none(gather)) is None or len(access.id_axes) != 1:
        return None
    table, values = access.table, access.values
    if (len(table.outer), len(table.width)) != (len(values.outer), len(values.width)):
        return None
    is_kept = all(row_labels[axis] < result.ndim for axis in values.examples + values.rows)
    shares_weights = all(row_labels[axis] not in weight_labels for axis in values.rows)
    is_short = result.size <= _MOST_GROWTH * math.prod(values.shape)
    has_few_rows = access.row_sizes[0] < access.entries
    return access if is_kept and shares_weights and is_short and has_few_rows else None


def _has_other_use(value: Value, path: Sequence[Value], graph: Graph) -> bool:
    """Other than by a product, which this rule may take too."""
    users = {user for user in graph.users[value] if user.name != "dot_general"}
    return value in graph.results or not users <= {step.producer for step in path}


def _times(plan: GatheredProduct, part: Part, speed: rates.Rates) -> tuple[float, float]:
    """XLA's and ours, for a gathered part's value with its gradient."""
    share = _share_of_rows(part)
    sizes = dict(zip(plan.weight_labels, plan.weights.shape, strict=True))
    columns = math.prod(size for label, size in sizes.items() if label not in plan.row_labels)
    rows_bytes = _bytes_of(plan, part)
    products = 3 * 2 * rows_bytes / plan.weights.dtype.itemsize * columns / speed.flops_per_us
    # The rows are gathered, written and read twice. Their cotangents are written, read and added.
    passes = 3 if part.is_needed_elsewhere else 7
    xla = products + passes * rows_bytes / speed.bytes_per_us
    moved = share * (6 * rows_bytes + 4 * _wide_bytes(plan)) + 2 * _wide_bytes(plan)
    return xla, share * products + moved / speed.bytes_per_us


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
