"""Computes `concatenate([x[ids], y], -1) @ w` as `(x @ w[:k])[ids] + y @ w[k:]`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.primitives.rows.flatten import signed
from jaxops._src.programs.rule import Rewrite, Settings
from jaxops._src.programs.sums import dots, respelling
from jaxops._src.programs.sums.accesses import Access, Mode
from jaxops._src.programs.sums.dots import Labels

_MODE_NAMES = {
    Mode.CLIP: "clip",
    Mode.FILL_OR_DROP: "fill",
    Mode.PROMISE_IN_BOUNDS: "promise_in_bounds",
}


class Part(NamedTuple):
    """Of the concatenation. Its operands are a table and ids, or else the part itself."""

    length: int  # along the joined axis
    dtypes: tuple[np.dtype, ...]  # its operand's, and those that it is cast to in turn
    access: Access | None = None
    fill: float = 0
    is_needed_elsewhere: bool = False


class GatheredProduct(NamedTuple):
    """Its operands are the weights, and then the parts'."""

    parts: tuple[Part, ...]
    joined_axis: int
    row_labels: Labels
    weight_labels: Labels
    weights: ShapedArray
    precision: dots.Precision
    result: ShapedArray
    avoids_scatters: bool = False  # even those whose ids differ, for `reproducible=True`


def multiply(
    plan: GatheredProduct, settings: Settings, rewrite: Rewrite, *operands: Array
) -> Array:
    value = functools.partial(_product, plan, False)
    if settings.on_tangents or not _has_own_derivative(plan):
        return respelling.rewritten(value, operands, rewrite)(*operands)[0]
    derived = respelling.rewritten(functools.partial(_product, plan, True), operands, rewrite)
    return _with_derivatives_of(derived, value)(*operands)


def _is_narrowed(part: Part) -> bool:
    return any(dtype.itemsize < part.dtypes[0].itemsize for dtype in part.dtypes)


def _has_own_derivative(plan: GatheredProduct) -> bool:
    return plan.result.dtype == jnp.bfloat16 or any(map(_is_narrowed, plan.parts))


def _cast(array: Array, dtypes: Sequence[np.dtype]) -> Array:
    return functools.reduce(lax.convert_element_type, dtypes, array)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(array: Array, dtypes: tuple[np.dtype, ...]) -> Array:
    """As by the casts, but in its own dtype, and with its derivatives not rounded."""
    return _cast(array, (*dtypes, array.dtype))


_rounded.defjvp(lambda dtypes, primals, tangents: (_rounded(primals[0], dtypes), tangents[0]))


def _product(plan: GatheredProduct, is_derived: bool, weights: Array, *operands: Array) -> Array:
    """The parts' products are held wide, so that the value is rounded once.

    With `is_derived`, it is the spelling to differentiate. That holds each cotangent in the dtype
    that the user's function does, but for float16, in which a row's sum of them could overflow.
    """
    wide = accumulation_dtype(plan.result.dtype)
    held = plan.result.dtype if is_derived and plan.result.dtype == jnp.bfloat16 else wide
    weight_axis = plan.weight_labels.index(plan.row_labels[plan.joined_axis])
    weights = weights.reshape(plan.weights.shape).astype(plan.weights.dtype)
    blocks = lax.split(weights, [part.length for part in plan.parts], weight_axis)
    remaining = iter(operands)
    terms = []
    others = []
    for part, block in zip(plan.parts, blocks, strict=True):
        array = next(remaining)
        if part.access is None:
            others.append((_cast(array, part.dtypes), block))
        elif is_derived and _is_narrowed(part):
            dtype = array.dtype if array.dtype.itemsize > wide.itemsize else wide
            prepare = functools.partial(_rounded, dtypes=part.dtypes)
            table = array.astype(dtype)
            terms.append(_term(plan, part, table, next(remaining), block, prepare, dtype))
        else:
            prepare = functools.partial(_cast, dtypes=part.dtypes)
            terms.append(_term(plan, part, array, next(remaining), block, prepare, held))
    if others:
        arrays, their_blocks = zip(*others, strict=True)
        left = jnp.concatenate(arrays, plan.joined_axis), plan.row_labels
        right = jnp.concatenate(their_blocks, weight_axis), plan.weight_labels
        labels = tuple(range(plan.result.ndim))
        terms.append(dots.contract(left, right, labels, plan.precision, held))
    total = functools.reduce(operator.add, (term.astype(wide) for term in terms))
    return total.astype(plan.result.dtype)


def _term(
    plan: GatheredProduct,
    part: Part,
    table: Array,
    ids: Array,
    weights: Array,
    prepare: Callable[[Array], Array],
    dtype: np.dtype,
) -> Array:
    """`prepare(table[ids]) @ weights`, in `dtype`."""
    access = part.access
    assert access is not None
    groups = access.values
    examples, entries, window = (
        tuple(plan.row_labels[axis] for axis in axes)
        for axes in (groups.examples, groups.rows, groups.outer + groups.width)
    )
    columns = tuple(label for label in range(plan.result.ndim) if label not in examples + entries)
    axis = len(examples)
    table = table.reshape(access.table.shape).transpose(
        access.table.examples + access.table.rows + access.table.outer + access.table.width
    )
    ids = ids.reshape(access.id_shape).transpose(access.id_order)[..., 0]
    ends, places = _ends_and_places(plan, part, table, ids, axis)
    count = table.shape[axis]
    is_named = respelling.for_each_example(functools.partial(_is_named, count + 2), axis)(places)

    def multiplied(rows: Array, is_named: Array) -> Array:
        # A NaN in a row that no id names must not reach the gradient of the weights.
        rows = jnp.where(jnp.expand_dims(is_named, range(axis + 1, rows.ndim)), prepare(rows), 0)
        left = rows, (*examples, entries[0], *window)
        right = weights.astype(rows.dtype), plan.weight_labels
        return dots.contract(left, right, (*examples, entries[0], *columns), plan.precision, dtype)

    products = multiplied(table, is_named[..., :count]), multiplied(ends, is_named[..., count:])
    found = respelling.rows_at(jnp.concatenate(products, axis), places, axis)
    return dots.rearranged(found, examples + entries + columns, tuple(range(plan.result.ndim)))


def _ends_and_places(
    plan: GatheredProduct, part: Part, table: Array, ids: Array, axis: int
) -> tuple[Array, Array]:
    """The two rows that ids below and above the range read, and each id's place if those follow
    the table's own.

    Such a row adds to the weights' gradient in every mode, and to the table's only under "clip".
    Reading it with the user's own mode keeps that, and shows `checkify` an id that is out of range.
    """
    assert part.access is not None
    count = table.shape[axis]
    ids = signed(ids)
    extremes = jnp.stack([jnp.minimum(ids.min(), 0), jnp.maximum(ids.max(), count - 1)])
    extremes = jnp.clip(extremes, -INT32_MAX, INT32_MAX)  # Indexing may convert them to int32.
    mode = part.access.mode
    ends = table.at[(*[slice(None)] * axis, extremes)].get(
        mode=_MODE_NAMES[mode],
        fill_value=part.fill if mode is Mode.FILL_OR_DROP else None,
        unique_indices=count > 1 and not plan.avoids_scatters,
        wrap_negative_indices=False,
    )
    return ends, jnp.where(ids < 0, count, jnp.where(ids >= count, count + 1, ids))


def _is_named(count: int, ids: Array) -> Array:
    # Not booleans, since a GPU's scatter writes single bytes by compare-and-swap.
    marks = jnp.zeros(count, np.int32).at[ids]
    return marks.set(1, mode="promise_in_bounds", wrap_negative_indices=False) != 0


def _with_derivatives_of(
    differentiated: Callable[..., list[Array]], value: respelling.Function
) -> respelling.Function:
    function = jax.custom_jvp(lambda *operands: value(*operands))

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        moving = {
            place: tangent
            for place, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }

        def restricted(given: dict[int, Array]) -> Array:
            return differentiated(*(dict(enumerate(primals)) | given).values())[0]

        point = {place: primals[place] for place in moving}
        return function(*primals), jax.jvp(restricted, (point,), (moving,))[1]

    function.defjvp(jvp, symbolic_zeros=True)
    return function
