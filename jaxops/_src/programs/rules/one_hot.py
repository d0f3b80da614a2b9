"""`one_hot(ids) @ table` as a lookup, and its transpose `one_hot(ids).T @ values` as a sum.

The zeros of the one-hot array count as discarding what they multiply. So a NaN in a row that an id
does not name stays out of that id's result, where the product would spread it over its column.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, broadcast_source, number_in
from jaxops._src.core.sharding import share_of
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, dots, rates, respelling
from jaxops._src.programs.sums.accesses import FLOATS, Shape
from jaxops._src.programs.sums.dots import Labels

_COPIES = ("convert_element_type", "copy", "stage")
_SORT_US_PER_ID = {"cpu": 5e-3, "cuda": 1e-4}


class OneHot(NamedTuple):
    """Its operands are the ids and the dense array: a table, or the values to add up."""

    sizes: Shape  # of each label
    id_labels: Labels  # of the ids' own axes, some of which may have size 1
    classes: int  # the label along which the one-hot array counts
    examples: Labels  # which both operands and the result have
    entries: Labels  # the one-hot array's others
    dense_labels: Labels
    dense: ShapedArray
    result: ShapedArray

    @property
    def is_lookup(self) -> bool:
        return self.classes >= self.result.ndim

    @property
    def columns(self) -> Labels:
        taken = (self.classes, *self.examples, *self.entries)
        return tuple(label for label in self.dense_labels if label not in taken)

    @property
    def order(self) -> Labels:
        """Of the rows that are looked up or added up."""
        return self.examples + self.entries + self.columns

    @property
    def sum_dtype(self) -> np.dtype:
        """Values that must be transposed may be left to XLA, which rounds each partial sum."""
        is_in_order = self.is_lookup or self.dense_labels == self.order
        return self.result.dtype if is_in_order else accumulation_dtype(self.result.dtype)

    def size(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)


class OneHotRule:
    sites = frozenset({"dot_general"})

    def match(self, site: Equation, graph: Graph) -> Match[OneHot] | None:
        for hot, dense in dots.both_orders(site):
            comparison = _comparison_behind(hot)
            if comparison and (found := _match(site, hot, comparison, dense)):
                return found
        return None

    def cost(self, plan: OneHot, settings: Settings) -> Gain:
        speed = rates.rates_for(settings, plan.dense.dtype)
        ids = share_of(plan.size(plan.examples + plan.entries), [plan.result])
        hot_size = ids * plan.sizes[plan.classes]
        width = plan.size(plan.columns)
        rows_bytes = ids * width * plan.result.dtype.itemsize
        # Both write the rows and read their cotangents. The sum of those may take a second pass.
        xla = 2 * 2 * hot_size * width / speed.flops_per_us + 2 * rows_bytes / speed.bytes_per_us
        ours = speed.overhead_us + ids * _SORT_US_PER_ID[settings.platform]
        ours += 4 * rows_bytes / speed.bytes_per_us
        gain = rates.gain_from("as a lookup" if plan.is_lookup else "as a sum by ids", xla, ours)
        table_size = plan.size((*plan.examples, plan.classes, *plan.columns))
        added = 0 if plan.dense.dtype == plan.sum_dtype else table_size * plan.sum_dtype.itemsize
        return costs.within_memory(gain._replace(added_bytes=added), settings)

    def emit(
        self, plan: OneHot, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        by_ids = functools.partial(_look_up if plan.is_lookup else _add_up, plan)
        product = respelling.rewritten(by_ids, operands, rewrite)
        if plan.is_lookup and plan.result.dtype.itemsize == 2 and not settings.on_tangents:
            product = _with_wide_transpose(plan, product)
        return product(*operands)


def _with_wide_transpose(
    plan: OneHot, look_up: Callable[..., list[Array]]
) -> Callable[..., list[Array]]:
    """`linear_transpose` asks for no derivative, and turns the value's gather into XLA's scatter.

    That must add in float32, as the product does. XLA fuses the casts into the gather.
    """
    wide = plan._replace(result=plan.result.update(dtype=accumulation_dtype(plan.result.dtype)))

    @jax.custom_jvp
    def function(ids: Array, table: Array) -> list[Array]:
        return [_look_up(wide, ids, table).astype(plan.result.dtype)]

    function.defjvp(lambda primals, tangents: jax.jvp(look_up, primals, tangents))
    return function


def _before_moves(operand: dots.Operand) -> dots.Operand:
    """Through broadcasts and transpositions."""
    while True:
        value, axes = broadcast_source(operand.value)
        operand = dots.Operand(value, tuple(operand.labels[axis] for axis in axes))
        move = value.producer
        if move is None or move.name != "transpose":
            return operand
        order = np.argsort(move.params["permutation"])
        operand = dots.Operand(move.operands[0], tuple(operand.labels[axis] for axis in order))


def _chooses_one_or_zero(choice: Equation) -> bool:
    """As `where(mask, 1, 0)` does."""
    if choice.name != "select_n":
        return False
    mask, *cases = choice.operands
    return mask.aval.shape == cases[0].aval.shape and list(map(number_in, cases)) == [0, 1]


def _comparison_behind(hot: dots.Operand) -> dots.Operand | None:
    """The result of `a == b` that it holds as 1 and 0. Every dtype has those."""
    while (producer := (hot := _before_moves(hot)).value.producer) and not why_pinned(producer):
        if producer.name == "eq":
            return hot
        dtype = hot.value.aval.dtype
        is_copy = producer.name in _COPIES or _chooses_one_or_zero(producer)
        if not is_copy or not (dtype in FLOATS or dtype.kind in "biu"):
            return None
        hot = hot._replace(value=producer.operands[0])
    return None


def _counted_label(operand: dots.Operand, sizes: Shape) -> int | None:
    """The label along which it is 0, 1, 2 and so on to the end, if it is nothing else."""
    dtypes = [operand.value.aval.dtype]
    operand = _before_moves(operand)
    while (cast := operand.value.producer) and cast.name == "convert_element_type":
        operand = _before_moves(operand._replace(value=cast.operands[0]))
        dtypes.append(operand.value.aval.dtype)
    iota = operand.value.producer
    if iota is None or iota.name != "iota":
        return None
    axis = iota.params["dimension"]
    label = operand.labels[axis]
    is_whole = operand.value.aval.shape[axis] == sizes[label]
    return label if is_whole and sizes[label] <= min(map(_most_counted, dtypes)) else None


def _most_counted(dtype: np.dtype) -> int:
    """It holds all whole numbers up to this one. Keras compares ids as floats."""
    if dtype in FLOATS:
        return min(2 ** (jnp.finfo(dtype).nmant + 1), INT32_MAX)
    return min(np.iinfo(dtype).max, INT32_MAX) if dtype.kind in "iu" else 0


def _match(
    site: Equation, hot: dots.Operand, comparison: dots.Operand, dense: dots.Operand
) -> Match[OneHot] | None:
    if not dots.is_plain(site, one_hot=hot.value):
        return None
    result = site.results[0].aval
    sizes = dots.sizes_of(site)
    assert comparison.value.producer is not None
    sides = [
        dots.Operand(value, comparison.labels[: value.aval.ndim])
        for value in comparison.value.producer.operands
    ]
    for ids, counter in (sides, sides[::-1]):
        ids = _before_moves(ids)
        if (classes := _counted_label(counter, sizes)) is None or _varies(ids, classes):
            continue
        others = [label for label in hot.labels if label != classes]
        examples = tuple(one for one in others if one in dense.labels and one < result.ndim)
        entries = tuple(label for label in others if label not in examples)
        plan = OneHot(
            sizes, ids.labels, classes, examples, entries, dense.labels, dense.value.aval, result
        )
        # A lookup contracts the classes alone, and a sum all entries.
        contracted = {label for label in hot.labels if label >= result.ndim}
        is_sum = classes not in dense.labels and contracted == set(entries)
        if entries and (contracted == {classes} or is_sum):
            return Match(plan, [ids.value, dense.value])
    return None


def _varies(operand: dots.Operand, label: int) -> bool:
    return dict(zip(operand.labels, operand.value.aval.shape, strict=True)).get(label, 1) != 1


def _spread(plan: OneHot, ids: Array) -> tuple[Array, Array]:
    """[*examples, *entries]: the ids, and whether each is in range."""
    wanted = (*plan.examples, *plan.entries, plan.classes)
    missing = tuple(label for label in wanted if label not in plan.id_labels)
    ids = ids.reshape((*ids.shape, *[1] * len(missing)))
    ids = dots.rearranged(ids, plan.id_labels + missing, wanted)[..., 0]
    ids = jnp.broadcast_to(ids, [plan.sizes[label] for label in wanted[:-1]])
    is_in_range = (ids >= 0) & (ids < plan.sizes[plan.classes])
    if ids.dtype in FLOATS:
        is_in_range &= ids == jnp.floor(ids)
    return ids.astype(np.int32), is_in_range


def _look_up(plan: OneHot, ids: Array, table: Array) -> Array:
    ids, is_in_range = _spread(plan, ids)
    table = dots.rearranged(table, plan.dense_labels, (*plan.examples, plan.classes, *plan.columns))
    table = table.astype(plan.result.dtype)
    # An id out of range is no error here, so `checkify` must not find one.
    found = respelling.rows_at(table, jnp.where(is_in_range, ids, 0), len(plan.examples))
    found = jnp.where(jnp.expand_dims(is_in_range, range(ids.ndim, found.ndim)), found, 0)
    return dots.rearranged(found, plan.order, tuple(sorted(plan.order)))


def _add_up(plan: OneHot, ids: Array, values: Array) -> Array:
    count = plan.sizes[plan.classes]

    def add_up(values: Array, ids: Array) -> Array:
        zeros = jnp.zeros((count + 1, *values.shape[ids.ndim :]), values.dtype)
        return zeros.at[ids].add(values, wrap_negative_indices=False)[:count]

    ids, is_in_range = _spread(plan, ids)
    values = dots.rearranged(values, plan.dense_labels, plan.order).astype(plan.sum_dtype)
    ids = jnp.where(is_in_range, ids, count)
    total = respelling.for_each_example(add_up, len(plan.examples))(values, ids)
    labels = (*plan.examples, plan.classes, *plan.columns)
    return dots.rearranged(total.astype(plan.result.dtype), labels, tuple(sorted(labels)))


RULE = OneHotRule()
