"""Finds the gather whose rows a sum adds up, so that a kernel can read them from their table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.sums import fusion
from jaxops._src.programs.sums.accesses import Access, Axes, Grouped, Mode, Shape, access_of
from jaxops._src.programs.sums.factors import Factor, Product, places_of_divisors, products_in
from jaxops._src.programs.sums.ids import as_given


class Mask(NamedTuple):
    axes: Axes
    keeps: bool  # the value for which an entry counts


class Chain(NamedTuple):
    """Its operands are the table, the ids if it has any, the weights and the masks.

    The axes of `access.values` are those of a `Product`, so none has size 1.
    """

    access: Access
    table: ShapedArray
    fill: float  # what an id out of range reads
    heads: int  # the parts of a row that have weights of their own
    weights: tuple[Axes, ...]  # for each weight, the axes of the values that it runs over
    masks: tuple[Mask, ...]
    has_ids: bool = True
    divisors: tuple[int, ...] = ()  # the places of the weights that divide


Found = tuple[Chain, list[Value]]  # with its operands


def find_chain(summed: Value, layout: Grouped, graph: Graph) -> Found | None:
    """`layout` groups the axes of `summed`, and the gathered rows must be grouped alike.

    A product that the program also needs as an array is not computed again.
    """
    for product in products_in(summed, graph):
        wanted = regrouped(layout, product.shape, product.groups)
        access = gathered(product.rows, product.shape)
        access = access and in_layout(access, wanted)
        if access and (found := chain_of(product, access)):
            return found
    return None


def find_repeated_rows(summed: Value, layout: Grouped) -> Found | None:
    """A chain whose rows are a broadcast along the entries, as in the gradient of a bag."""
    for product in products_in(summed):
        access = repeated(product.rows, regrouped(layout, product.shape, product.groups))
        if access and (found := chain_of(product, access, has_ids=False)):
            return found
    return None


def regrouped(array: Grouped, shape: Shape, groups: Sequence[Axes]) -> Grouped:
    """The same groups, where axis i of the array is cut into `groups[i]` of `shape`."""

    def cut(axes: Axes) -> Axes:
        return tuple(part for axis in axes for part in groups[axis])

    return Grouped(shape, *map(cut, (array.examples, array.outer, array.rows, array.width)))


def gathered(rows: Factor, shape: Shape) -> Access | None:
    """If the factor is a gather of whole rows that runs over all axes of the terms."""
    gather = rows.value.producer
    if gather is None or gather.name != "gather" or len(rows.axes) != len(shape):
        return None
    if why_pinned(gather) or (access := access_or_none(gather)) is None:
        return None
    values = regrouped(access.values, shape, rows.groups)
    # The axes of a gather's ids are in the order that they have in its result.
    in_ids = [axis for axis in rows.axes if axis in values.examples + values.rows]
    id_order = (*map(in_ids.index, values.examples + values.rows), len(in_ids))
    return access._replace(values=values, id_order=id_order)


def repeated(rows: Factor, layout: Grouped) -> Access | None:
    """If the factor lacks only axes of the entries. Then an entry's id is its own position, which
    is clipped to 0 along those."""
    missing = set(layout.order) - set(rows.axes)
    if not missing or not missing <= set(layout.rows) or list(rows.axes) != sorted(rows.axes):
        return None
    shape = tuple(1 if axis in missing else size for axis, size in enumerate(layout.shape))
    id_order = tuple(range(len(layout.examples) + len(layout.rows) + 1))
    return Access(layout._replace(shape=shape), layout, id_order, layout.rows, Mode.CLIP)


def in_layout(access: Access, layout: Grouped) -> Access | None:
    """With its entries in the layout's order, if it differs in nothing else."""
    values = access.values
    if values._replace(rows=layout.rows) != layout or set(values.rows) != set(layout.rows):
        return None
    examples = len(values.examples)
    in_ids = dict(zip(values.rows, access.id_order[examples:-1], strict=True))
    entries = [in_ids[axis] for axis in layout.rows]
    id_order = (*access.id_order[:examples], *entries, access.id_order[-1])
    return access._replace(values=layout, id_order=id_order)


def _count_heads(weights: Sequence[Factor], layout: Grouped) -> int:
    """The size of the width's axes, up to the last along which a weight varies."""
    varying = {axis for weight in weights for axis in weight.axes}
    count = max((i + 1 for i, axis in enumerate(layout.width) if axis in varying), default=0)
    return layout.size(layout.width[:count])


def _suits_kernels(product: Product, layout: Grouped) -> bool:
    """They take a mask for each entry. A weight for each column would be spread to every entry."""
    by_entry = {*layout.examples, *layout.rows}
    by_column = [weight for weight in product.weights if set(weight.axes).isdisjoint(layout.rows)]
    masks_suit = all(by_entry.issuperset(mask.axes) for mask in product.masks)
    return masks_suit and _count_heads(by_column, layout) == 1


def _bytes_to_join(weights: Sequence[Factor], layout: Grouped) -> int:
    """The kernels read one array with a weight for each entry and head. XLA never builds it."""
    if not weights:
        return 0
    varies_outside = any(axis in layout.outer for weight in weights for axis in weight.axes)
    by_entry = layout.examples + layout.rows + (layout.outer if varies_outside else ())
    heads = _count_heads(weights, layout)
    size = layout.size(by_entry) * heads
    whole = [weight for weight in weights if weight.value.aval.size == size]
    itemsize = max(weight.value.aval.dtype.itemsize for weight in weights)
    is_alone = len(whole) == len(weights) == 1 and not weights[0].is_inverted
    if is_alone and (itemsize >= 4 or 1 < heads == layout.size(layout.width)):
        is_in_order = list(weights[0].axes) == sorted(weights[0].axes, key=layout.order.index)
        if is_in_order and fusion.is_in_memory(weights[0].value):
            return 0
    else:
        itemsize = max(itemsize, 4)
    replaced = [one.value.aval.dtype for one in whole if fusion.comes_from_temporary(one.value)]
    return size * (itemsize - max((dtype.itemsize for dtype in replaced), default=0))


def fill_of(gather: Equation) -> float:
    """NaN is always the same object, so that plans which hold it are equal."""
    if gather.params["mode"] is not Mode.FILL_OR_DROP:
        return 0
    fill = gather.params["fill_value"]
    if fill is None or math.isnan(fill):
        return math.nan
    return float(np.asarray(fill, gather.results[0].aval.dtype))


def access_or_none(gather: Equation) -> Access | None:
    if not all(isinstance(operand.aval.size, int) for operand in gather.operands):
        return None
    try:
        return access_of(gather)
    except LeftAloneError:  # The gather stays a site of its own, and is reported there.
        return None


def chain_of(product: Product, access: Access, *, has_ids: bool = True) -> Found | None:
    """`access` reads the product's rows."""
    if not _suits_kernels(product, access.values):
        return None
    if _bytes_to_join(product.weights, access.values) > fusion.MOST_ADDED_BYTES:
        return None
    gather = product.rows.value.producer if has_ids else None
    read = [product.rows.value]
    if gather:
        access, ids = as_given(access, gather.operands[1])
        read = [gather.operands[0], ids]
    chain = Chain(
        access,
        table=read[0].aval,
        fill=fill_of(gather) if gather else 0,
        heads=_count_heads(product.weights, access.values),
        weights=tuple(weight.axes for weight in product.weights),
        masks=tuple(Mask(mask.axes, not mask.is_inverted) for mask in product.masks),
        has_ids=has_ids,
        divisors=places_of_divisors(product.weights),
    )
    return chain, [*read, *(factor.value for factor in product.weights + product.masks)]
