"""Reads the terms of a sum as `where(masks, rows * weights / divisors, 0)`, however it is spelt."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums import dots, fusion, views
from jaxops._src.programs.sums.accesses import FLOATS, Axes, Grouped, Shape
from jaxops._src.programs.sums.ids import is_reshape
from jaxops._src.programs.sums.views import View, Viewed

Reading = TypeVar("Reading")

# More would not be one product in practice. The limit also bounds the search for each site.
_MOST_FACTORS = 6
_MOST_VISITED = 64
_LINK_PARAMETERS = {
    "convert_element_type": {"new_dtype", "weak_type", "sharding"},
    "mul": {"out_dtype"},
    "div": set(),
    "dot_general": {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"},
    "select_n": set(),
}


class Factor(NamedTuple):
    """An array as it is before it is moved and broadcast to the terms."""

    value: Value
    groups: tuple[Axes, ...]  # for each of its axes, those of the terms that it runs over
    is_inverted: bool = False  # a divisor, or a mask that keeps where it is false

    @property
    def axes(self) -> Axes:
        return tuple(itertools.chain(*self.groups))


class Product(NamedTuple):
    """One reading of the terms. Their axes are cut so that each factor has whole ones."""

    shape: Shape  # with no axis of size 1
    groups: tuple[Axes, ...]  # for each axis that the terms have in the program
    rows: Factor
    weights: tuple[Factor, ...]
    masks: tuple[Factor, ...]

    def axes_of(self, given: Sequence[int]) -> Axes:
        """What some of the program's axes were cut into."""
        return tuple(axis for one in given for axis in self.groups[one])


class _Path(NamedTuple):
    """From the sum back to `rows`. Each factor comes with whether it is inverted."""

    rows: Viewed
    weights: tuple[tuple[Viewed, bool], ...] = ()
    masks: tuple[tuple[Viewed, bool], ...] = ()
    is_computed_anyway: bool = False  # a value on the way is written out for another use


class Reduction(NamedTuple):
    """A sum over axes of its terms. The result has their other axes, in order."""

    total: Equation  # a `reduce_sum`, or a `dot_general`, whose terms have an axis for each label
    shape: Shape
    summed: Axes
    result: ShapedArray
    divisor: float = 1  # of a mean in half precision

    @property
    def is_rounded(self) -> bool:
        return self.total.name == "reduce_sum" and self.result != self.total.results[0].aval


def products_in(terms: Value, graph: Graph | None = None) -> Iterator[Product]:
    """Given the graph, none repeats a multiplication whose result XLA writes out anyway."""
    if dots.has_known_size(terms.aval):
        start = _Path(Viewed(terms, views.whole(terms.aval.shape)))
        yield from _products(terms.aval.shape, [start], graph, None)


def first_reading(
    site: Equation, graph: Graph, read: Callable[[Reduction, Product], Reading | None]
) -> Reading | None:
    """What `read` first makes of the terms of a sum over gathered rows."""
    if (reduction := reduction_of_gathered(site, graph)) is None:
        return None
    readings = (read(reduction, product) for product in _products_of(reduction, graph))
    return next(filter(None, readings), None)


def _products_of(reduction: Reduction, graph: Graph) -> Iterator[Product]:
    total = reduction.total
    if total.name == "reduce_sum":
        return products_in(total.operands[0], graph)
    starts = _through_product(total, views.whole(reduction.shape), (), ())
    return _products(reduction.shape, list(starts), graph, total)


def reduction_of_gathered(site: Equation, graph: Graph) -> Reduction | None:
    """Of a site whose terms may have a gather among their factors.

    `jnp.sum` and `jnp.mean` of half precision widen, sum and round. Then the site is the rounding.
    """
    result = site.results[0].aval
    total: Equation | None = site
    divisor = 1.0
    if site.name == "convert_element_type":
        if result.dtype not in FLOATS or result.dtype.itemsize != 2:
            return None
        total, divisor = _sum_before(site.operands[0], graph)
    if total is None or result.dtype not in FLOATS or not _reaches_gather(total.operands):
        return None
    if total.name == "dot_general":
        if not dots.is_plain(total):
            return None
        shape = dots.sizes_of(total)
        return Reduction(total, shape, tuple(range(result.ndim, len(shape))), result)
    if why_pinned(total) or not {"axes", "out_sharding"}.issuperset(total.params):
        return None
    shape = total.operands[0].aval.shape
    return Reduction(total, shape, tuple(total.params["axes"]), result, divisor)


def places_of_divisors(weights: Sequence[Factor]) -> tuple[int, ...]:
    return tuple(place for place, weight in enumerate(weights) if weight.is_inverted)


def summed_along(terms: Grouped, summed: Axes) -> Grouped:
    """With size 1 along those axes."""
    shape = tuple(1 if axis in summed else size for axis, size in enumerate(terms.shape))
    return terms._replace(shape=shape)


def _sum_before(value: Value, graph: Graph) -> tuple[Equation | None, float]:
    """The `reduce_sum` from which nothing but `value` is made, and the number that divides it."""
    divisor = 1.0
    while (step := value.producer) and not why_pinned(step):
        if step.name not in ("reduce_sum", "div") and not is_reshape(step):
            break
        if len(graph.users[value]) != 1 or value in graph.results:
            break
        if step.name == "reduce_sum":
            return step, divisor
        number = number_in(step.operands[1]) if step.name == "div" else 1
        keeps_size = step.operands[0].aval.size == value.aval.size
        if not (keeps_size and isinstance(number, int | float) and 1 <= number < np.inf):
            break
        divisor *= number
        value = step.operands[0]
    return None, 1


def _reaches_gather(values: Sequence[Value]) -> bool:
    """A quick look, since every sum and matrix product of a model comes here."""
    pending = list(values)
    for _ in range(_MOST_VISITED):
        if not pending:
            break
        link = pending.pop(0).producer
        if link and link.name == "gather":
            return True
        if link and _is_link(link):
            pending += link.operands
    return False


def _is_link(equation: Equation) -> bool:
    if equation.name in views.MOVES:
        return True
    known = _LINK_PARAMETERS.get(equation.name)
    if known is None or not known.issuperset(equation.params):
        return False
    return equation.name != "dot_general" or not equation.params["dimension_numbers"][0][0]


def _products(
    shape: Shape, pending: list[_Path], graph: Graph | None, total: Equation | None
) -> Iterator[Product]:
    """Depth first."""
    seen = set[Viewed]()
    while pending:
        path = pending.pop()
        value = path.rows.value
        link = value.producer
        if path.rows in seen or value.aval.dtype not in FLOATS or (link and why_pinned(link)):
            continue
        seen.add(path.rows)
        if product := _in_whole_axes(shape, path):
            yield product
        if link is None or not _is_link(link):
            continue
        is_shared = graph is not None and fusion.is_written_out(value, graph, besides=total)
        is_shared |= path.is_computed_anyway
        if link.name in views.MOVES or link.name == "convert_element_type":
            pending += _through_move(link, path._replace(is_computed_anyway=is_shared))
        elif not is_shared and len(path.weights) + len(path.masks) < _MOST_FACTORS:
            pending += _through_factor(link, path)


def _through_move(link: Equation, path: _Path) -> Iterator[_Path]:
    if link.name in views.MOVES:
        if earlier := views.before(link, path.rows.view):
            yield path._replace(rows=earlier)
    elif is_widening(link):
        yield path._replace(rows=path.rows._replace(value=link.operands[0]))


def is_widening(cast: Equation) -> bool:
    before = cast.operands[0].aval.dtype
    after = cast.results[0].aval.dtype
    return before in FLOATS and (before == after or before.itemsize < after.itemsize)


def _through_factor(link: Equation, path: _Path) -> Iterator[_Path]:
    view = path.rows.view
    if link.name == "select_n":
        mask, *cases = (_operand(operand, view) for operand in link.operands)
        # In `where(mask, rows, 0) * weight`, a weight that is not finite shows through the mask.
        if mask.value.aval.dtype == bool and len(cases) == 2 and not path.weights:
            for keeps in (False, True):
                if number_in(cases[not keeps].value) == 0:
                    factor = views.source_of(mask), not keeps
                    yield _Path(cases[keeps], masks=(*path.masks, factor))
        return
    dtypes = {value.aval.dtype for value in (*link.operands, *link.results)}
    if len(dtypes) == 1 and (link.name != "dot_general" or dots.is_plain(link)):
        yield from _through_product(link, view, path.weights, path.masks)


def _operand(value: Value, view: View) -> Viewed:
    """Of an elementwise operation."""
    return views.placed(value, view, range(value.aval.ndim))


def _through_product(
    product: Equation,
    view: View,
    weights: tuple[tuple[Viewed, bool], ...],
    masks: tuple[tuple[Viewed, bool], ...],
) -> Iterator[_Path]:
    """The smaller operand is the likelier weight, and that reading comes last."""
    if product.name == "dot_general":
        left, right = (views.placed(value, view, axes) for value, axes in dots.operands_of(product))
    else:
        left, right = (_operand(operand, view) for operand in product.operands)
    divides = product.name == "div"
    pairs = [(left, right)] if divides else [(right, left), (left, right)]
    readings = [(rows, _weight(weight)) for rows, weight in pairs]
    for rows, weight in sorted(readings, key=lambda reading: -reading[1].value.aval.size):
        yield _Path(rows, (*weights, (weight, divides)), masks)


def _weight(array: Viewed) -> Viewed:
    """What it is before all moves and widening casts."""
    while cast := (array := views.source_of(array)).value.producer:
        if cast.name != "convert_element_type" or why_pinned(cast) or not is_widening(cast):
            break
        array = array._replace(value=cast.operands[0])
    return array


def _in_whole_axes(shape: Shape, path: _Path) -> Product | None:
    whole = views.whole(shape)
    arrays = [path.rows, *(array for array, _ in path.weights + path.masks)]
    if (cuts := views.cuts_for([whole, *(array.view for array in arrays)])) is None:
        return None

    def factor(array: Viewed, is_inverted: bool = False) -> Factor:
        return Factor(array.value, cuts.axes_of(array.view), is_inverted)

    weights = tuple(itertools.starmap(factor, path.weights))
    masks = tuple(itertools.starmap(factor, path.masks))
    return Product(cuts.shape, cuts.axes_of(whole), factor(path.rows), weights, masks)
