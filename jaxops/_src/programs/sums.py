"""The rules for scatter-adds, and for gathers, whose gradients are scatter-adds."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import flat as jaxprs
from jaxops._src.core import native
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.flat import Step
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, is_divided, merged
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Entries
from jaxops._src.programs import costs
from jaxops._src.programs.accesses import Access, Mode, access_of
from jaxops._src.programs.chains import chain_of, heads_of
from jaxops._src.programs.sites import LeftAloneError, Replacement, Settings

_FLOATS = [np.dtype(dtype) for dtype in (jnp.float16, jnp.bfloat16, np.float32, np.float64)]


class _Arrays(NamedTuple):
    base: Any  # or None for zeros
    target_ids: Any
    x: Any  # the values, or the table that they are looked up in
    source_ids: Any = None
    weights: tuple[Any, ...] = ()
    masks: tuple[Any, ...] = ()


class _Sum(NamedTuple):
    target: Access
    result: Any  # its type
    source: Access | None = None
    fill: float = 0
    heads: int = 1
    weight_axes: tuple[tuple[int, ...], ...] = ()  # of the values, for each axis of each weight
    mask_axes: tuple[tuple[tuple[int, ...], bool], ...] = ()


def _split(access: Access, table: Any, ids: Array) -> dict[str, Any]:
    def along(array: Any, axes: Any) -> Any:
        return merged(axes_of(array)[axis] for axis in axes)

    groups = access.table
    return {
        "batch": tuple(along(table, axes) for axes in groups[1:3] if groups.size(axes) != 1),
        "rows": along(table, groups.rows[:1]),
        "width": along(table, groups.width),
        "entries": along(ids, access.id_order[len(groups.examples) : -1]),
    }


def _layout_of_sum(arrays: _Arrays, *, plan: _Sum, **_: Any) -> Layout:
    like = jax.ShapeDtypeStruct(plan.result.shape, plan.result.dtype, sharding=plan.result.sharding)
    split = _split(plan.target, like, arrays.target_ids)
    return plan.result.sharding.spec, split if plan.source is None else {
        **split,
        "rows": (),
        "width": (),
    }


def _by_entry(array: Array, axes: tuple[int, ...], access: Access, heads: int) -> Array:
    """[*batch, entries, heads], from an array that broadcasts to the values."""
    values, sizes = access.values, dict(zip(axes, array.shape, strict=True))
    is_shared = all(sizes.get(axis, 1) == 1 for axis in values.outer)
    whole = {*values.examples, *values.rows, *(() if is_shared else values.outer)}
    whole |= {a for i, a in enumerate(values.width) if values.size(values.width[: i + 1]) <= heads}
    shape = [size if axis in whole else 1 for axis, size in enumerate(values.shape)]
    spread = lax.broadcast_in_dim(array, shape, axes).transpose(values.order)
    return spread.reshape(*access.batch(shared=is_shared), access.entries, heads)


def _chain_entries(arrays: _Arrays, plan: _Sum, source: Access) -> Entries:
    def joined(operation: Any, parts: list[Array]) -> Array | None:
        return functools.reduce(operation, parts) if parts else None

    # To convert one weight for each feature would build an array of the entries' rows.
    is_bare = len(arrays.weights) == 1 and source.table_shape(plan.heads)[-1] == 1
    weights = [
        _by_entry(
            w if is_bare and plan.heads > 1 else w.astype(accumulation_dtype(plan.result.dtype)),
            axes,
            source,
            plan.heads,
        )
        for w, axes in zip(arrays.weights, plan.weight_axes, strict=True)
    ]
    masks = [
        _by_entry(mask if keeps else ~mask, axes, source, 1)[..., 0]
        for mask, (axes, keeps) in zip(arrays.masks, plan.mask_axes, strict=True)
    ]
    sides = source.side(arrays.source_ids), plan.target.side(arrays.target_ids)
    return Entries(*sides, joined(operator.mul, weights), joined(operator.and_, masks))


def _sum_of_fills(entries: Entries, plan: _Sum, source: Access, caller: Caller) -> Array:
    """What the entries add whose sources are out of range, with a width of 1."""
    pairs = zip(entries.source.index, source.row_sizes, strict=True)
    is_filled = functools.reduce(operator.or_, ((ids < 0) | (ids >= size) for ids, size in pairs))[
        ..., None
    ]
    terms = jnp.where(is_filled, np.array(plan.fill, accumulation_dtype(plan.result.dtype)), 0)
    if entries.weights is not None:
        terms *= jnp.where(is_filled, entries.weights.astype(terms.dtype), 0)
    rows_ = plan.target.table_shape(plan.heads)[len(source.batch()) : -1]
    narrow = Entries(BY_POSITION, entries.target, keep=entries.keep)
    return rows.sum_rows(terms[..., None], narrow, (*terms.shape[:-2], *rows_, 1), caller)


@jitted(_layout_of_sum)
def _summed(arrays: _Arrays, *, plan: _Sum, caller: Caller) -> Array:
    target, source, dtype = plan.target, plan.source, plan.result.dtype
    if source is None:
        x, entries = (
            target.as_values(arrays.x),
            Entries(BY_POSITION, target.side(arrays.target_ids)),
        )
    else:
        x, entries = (
            source.as_table(arrays.x.astype(dtype), plan.heads),
            _chain_entries(arrays, plan, source),
        )
    if arrays.base is None:
        out = rows.sum_rows(x, entries, target.table_shape(plan.heads), caller)
    else:
        out = rows.add_rows(target.as_table(arrays.base, plan.heads), x, entries, caller)
    if source is not None and plan.fill != 0:
        out += _sum_of_fills(entries, plan, source, caller).astype(dtype)
    return target.table.restored(out)


@functools.lru_cache(maxsize=64)
def _sum_of_leaves(tree: Any, plan: _Sum, caller: Caller) -> Callable[..., list[Array]]:
    """One function for a model's equal sums, so that JAX traces it once."""
    return lambda *leaves: [_summed(tree.unflatten(leaves), plan=plan, caller=caller)]


def _checked_access(step: Step, settings: Settings) -> Access:
    access, dtype = access_of(step), step.operands[0].aval.dtype
    if not all(isinstance(atom.aval.size, int) for atom in (*step.operands, *step.results)):
        raise LeftAloneError("its sizes are symbolic")
    if dtype not in _FLOATS:
        raise LeftAloneError(f"its dtype is {dtype}")
    if step.params["unique_indices"] or access.entries == 1:
        raise LeftAloneError("no two of its ids are equal, so XLA has nothing to add up")
    if reason := native.why_no_kernel(settings.platform, None) or native.problem_on(
        settings.platform
    ):
        raise LeftAloneError(reason)
    return access


def _caller(op: str, settings: Settings, step: Step) -> Caller:
    """Nothing but the kernels is reproducible on a GPU."""
    is_forced = (
        settings.reproducible
        and settings.platform == "cuda"
        and not is_divided(a.aval for a in step.operands)
    )
    return Caller(op, "native" if is_forced else None)


def replace_scatter_add(step: Step, settings: Settings) -> Replacement:
    target, (base, ids, values) = _checked_access(step, settings), step.operands
    arrays = _Arrays(None if jaxprs.number_of(base) == 0 else base, ids, values)
    plan, op = _Sum(target, step.results[0].aval), "index_add" if arrays.base else "segment_sum"
    chain = chain_of(values, target)
    if chain and costs.is_worth_fusing(chain, step):
        fill = chain.gather.params["fill_value"] if chain.access.mode is Mode.FILL_OR_DROP else 0
        fill = (
            math.nan
            if fill is None
            else np.asarray(fill, chain.gather.results[0].aval.dtype).item()
        )
        weights, masks = (
            [jaxprs.source_of(atom) for atom in atoms]
            for atoms in (chain.weights, [m for m, _ in chain.masks])
        )
        arrays = _Arrays(
            *arrays[:2],
            chain.gather.operands[0],
            chain.gather.operands[1],
            tuple(a for a, _ in weights),
            tuple(a for a, _ in masks),
        )
        plan, op = (
            plan._replace(
                source=chain.access,
                fill=fill if fill == fill else math.nan,  # one object, so that plans are equal
                heads=heads_of(chain.weights, target),
                weight_axes=tuple(axes for _, axes in weights),
                mask_axes=tuple(
                    (axes, keeps) for (_, axes), (_, keeps) in zip(masks, chain.masks, strict=True)
                ),
            ),
            "gather_reduce",
        )
    reason = costs.why_taken(step, target, chain if plan.source else None, settings)
    operands, tree = jax.tree.flatten(arrays)
    function = _sum_of_leaves(tree, plan, _caller(op, settings, step))
    return Replacement(function, operands, f"as {op}: {reason}")


def _layout_of_lookup(x: Array, ids: Array, *, access: Access, result: Any, **_: Any) -> Layout:
    return result.sharding.spec, _split(access, x, ids)


@jitted(_layout_of_lookup)
def _looked_up(x: Array, ids: Array, *, access: Access, result: Any, caller: Caller) -> Array:
    entries = Entries(access.side(ids), BY_POSITION)
    return access.values.restored(
        rows.sum_rows(access.as_table(x), entries, access.values_shape(), caller)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gathered(params: Any, ours: Any, x: Array, ids: Array) -> Array:
    """The value stays XLA's gather, which it can fuse into what follows."""
    return lax.gather_p.bind(x, ids, **dict(params))


@_gathered.defjvp
def _gathered_jvp(params: Any, ours: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _gathered(params, ours, *primals), _looked_up(tangents[0], primals[1], **dict(ours))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gathered_once(params: Any, ours: Any, x: Array, ids: Array) -> Array:
    return _gathered(params, ours, x, ids)


def replace_gather(step: Step, settings: Settings) -> Replacement:
    access = _checked_access(step, settings)
    reason = costs.why_taken(step, access, None, settings)
    ours = {
        "access": access,
        "result": step.results[0].aval,
        "caller": _caller("index_select", settings, step),
    }
    function = functools.partial(_gathered_once, tuple(step.params.items()), tuple(ours.items()))
    return Replacement(
        lambda *arrays: [function(*arrays)], step.operands, f"for its gradient: {reason}"
    )
