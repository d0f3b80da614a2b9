"""Finds what a sum adds up: `where(mask, table[ids] * weights, 0)`, in any order that means so."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Value, broadcast_source, number_in, varying_axes
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.sums.accesses import FLOATS, Access, Axes, Grouped, Mode, access_of

# More would not be one product in practice. The limit also bounds the search for each site.
_MOST_FACTORS = 6
_LINK_PARAMETERS = {
    "convert_element_type": {"new_dtype", "weak_type", "sharding"},
    "mul": {"out_dtype"},
    "dot_general": {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"},
    "select_n": set(),
}


class Mask(NamedTuple):
    axes: Axes
    keeps: bool  # the value for which an entry counts


class Chain(NamedTuple):
    """Its operands are the table, the ids if it has any, the weights and the masks."""

    access: Access
    table: ShapedArray
    fill: float  # what an id out of range reads
    heads: int  # the parts of a row that have weights of their own
    weights: tuple[Axes, ...]  # for each axis of each weight, that of the values which it becomes
    masks: tuple[Mask, ...]
    has_ids: bool = True


class _Factor(NamedTuple):
    """A weight or a mask, as it is before it is broadcast to the values."""

    value: Value
    axes: Axes
    keeps: bool | None = None  # for a mask

    @property
    def varying(self) -> set[int]:
        pairs = zip(self.axes, self.value.aval.shape, strict=True)
        return {axis for axis, size in pairs if size != 1}


class _Path(NamedTuple):
    """From the sum back to `rows`."""

    rows: Value
    weights: tuple[_Factor, ...] = ()
    masks: tuple[_Factor, ...] = ()


def find_chain(summed: Value, layout: Grouped | None = None) -> tuple[Chain, list[Value]] | None:
    """With its operands. Given a `layout`, the gathered rows must have it."""
    for path in _paths_from(summed):
        gather = path.rows.producer
        if gather is None or gather.name != "gather" or path.rows.aval.shape != summed.aval.shape:
            continue
        access = access_or_none(gather)
        if access and layout in (None, access.values) and _suits_kernels(path, access.values):
            return _chain(path, access, gather.operands, fill_of(gather))
    return None


def find_repeated_rows(summed: Value, layout: Grouped) -> tuple[Chain, list[Value]] | None:
    """A chain whose rows are a broadcast along the entries, as in the gradient of a bag."""
    for path in _paths_from(summed):
        table, axes = broadcast_source(path.rows)
        sizes = dict(zip(axes, table.aval.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(layout.shape)))
        repeated = {axis for axis, size in enumerate(shape) if size != layout.shape[axis]}
        if repeated and repeated <= set(layout.rows) and _suits_kernels(path, layout):
            # An entry's id is its own position, which is clipped to 0 along a repeated axis.
            id_order = tuple(range(len(layout.examples) + len(layout.rows) + 1))
            access = Access(layout._replace(shape=shape), layout, id_order, layout.rows, Mode.CLIP)
            chain, operands = _chain(path, access, [table], fill=0)
            return chain._replace(has_ids=False), operands
    return None


def _paths_from(summed: Value) -> Iterator[_Path]:
    """Each way to read `summed` as rows with weights and masks, depth first."""
    pending = [_Path(summed)]
    seen = set[Value]()
    while pending:
        path = pending.pop()
        link = path.rows.producer
        aval = path.rows.aval
        if path.rows in seen or aval.dtype not in FLOATS or (link and why_pinned(link)):
            continue
        seen.add(path.rows)
        yield path
        has_room = len(path.weights) + len(path.masks) < _MOST_FACTORS
        if link and _is_link(link) and has_room and aval.shape == summed.aval.shape:
            pending += _steps_back(link, path)


def _is_link(equation: Equation) -> bool:
    known = _LINK_PARAMETERS.get(equation.name)
    return known is not None and known.issuperset(equation.params)


def _steps_back(link: Equation, path: _Path) -> Iterator[_Path]:
    """The ways to read `link` as acting on gathered rows. The likeliest comes last."""
    dtype = path.rows.aval.dtype
    if link.name == "convert_element_type":
        before = link.operands[0]
        if before.aval.dtype == dtype or before.aval.dtype.itemsize < dtype.itemsize:
            yield path._replace(rows=before)
    elif link.name == "select_n":
        mask, *cases = link.operands
        # In `where(mask, rows, 0) * weight`, a weight that is not finite shows through the mask.
        if mask.aval.dtype == bool and len(cases) == 2 and not path.weights:
            for keeps in (False, True):
                if number_in(cases[not keeps]) == 0:
                    factor = _Factor(*broadcast_source(mask), keeps)
                    yield _Path(cases[keeps], masks=(*path.masks, factor))
    elif all(operand.aval.dtype == dtype for operand in link.operands):
        for rows, weight in _readings_of_product(link):
            factor = _Factor(*broadcast_source(weight))
            yield _Path(rows, (*path.weights, factor), path.masks)


def _readings_of_product(product: Equation) -> list[tuple[Value, Value]]:
    """As (rows, weight). The smaller operand is the likelier weight."""
    left, right = product.operands
    if product.name == "mul":
        readings = [(right, left), (left, right)]
        return sorted(readings, key=lambda reading: -len(varying_axes(reading[1])))
    # BCOO weights its rows by a `dot_general` that has only batch axes on the left.
    leading = tuple(range(left.aval.ndim))
    is_scaling = product.params["dimension_numbers"] == (((), ()), (leading, leading))
    return [(right, left)] if is_scaling else []


def _count_heads(weights: Sequence[_Factor], layout: Grouped) -> int:
    """The size of the width's axes, up to the last along which a weight varies."""
    varying = {axis for weight in weights for axis in weight.varying}
    count = max((i + 1 for i, axis in enumerate(layout.width) if axis in varying), default=0)
    return layout.size(layout.width[:count])


def _suits_kernels(path: _Path, layout: Grouped) -> bool:
    """They take a mask for each entry. A weight for each column would be spread to every entry."""
    by_entry = {*layout.examples, *layout.rows}
    by_column = [weight for weight in path.weights if weight.varying.isdisjoint(layout.rows)]
    masks_suit = all(mask.varying <= by_entry for mask in path.masks)
    return masks_suit and _count_heads(by_column, layout) == 1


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


def _chain(
    path: _Path, access: Access, read: Sequence[Value], fill: float
) -> tuple[Chain, list[Value]]:
    """`read` has the table, and its ids."""
    chain = Chain(
        access,
        table=read[0].aval,
        fill=fill,
        heads=_count_heads(path.weights, access.values),
        weights=tuple(weight.axes for weight in path.weights),
        masks=tuple(Mask(mask.axes, bool(mask.keeps)) for mask in path.masks),
    )
    return chain, [*read, *(factor.value for factor in path.weights + path.masks)]
