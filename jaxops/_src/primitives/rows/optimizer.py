"""A row-sparse optimizer's step, and the norm of its gradient.

One kernel does either. For other platforms, and under `vmap` or a derivative, the same is composed
of the other row primitives.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype, index_dtype
from jaxops._src.core.primitive import Caller, Primitive, push_forward
from jaxops._src.core.sharding import Axes, OnShards, Split, first_index, spec_of
from jaxops._src.primitives.rows import ffi
from jaxops._src.primitives.rows.entries import BY_POSITION, Addressing, Entries, Side
from jaxops._src.primitives.rows.map_and_dot import overwrite_rows, sum_rows
from jaxops._src.primitives.rows.meshes.division import own_ids
from jaxops._src.primitives.rows.random_rounding import noise_for, noise_origin, rounded_at_random
from jaxops._src.primitives.rows.terms import Term, listed


class Rule(enum.IntEnum):
    """As in src/rows/contract.h."""

    SGD = 0
    ADAGRAD = 1
    ROWWISE_ADAGRAD = 2
    ADAM = 3
    SQUARE_NORM = 4


class Settings(NamedTuple):
    """As in src/rows/optimizer_rules.h."""

    scale: Any = 1
    gradient_rate: Any = 0
    mean_rate: Any = 0
    mean_share: Any = 0
    square_share: Any = 0
    eps: Any = 0
    eps_root: Any = 0
    decay: Any = None  # which is passed apart, and only if there is one


class Arrays(NamedTuple):
    table: Array
    means: Array | None
    squares: Array | None


class _Operands(NamedTuple):
    term: Term  # without its scale, which is the first of the settings
    settings: Array
    arrays: Arrays
    noise_origin: Array | None  # see random_rounding.py
    decay: Array | None


def _bind(
    rule: Rule, term: Term, settings: Settings, arrays: Arrays, origin: Array | None, caller: Caller
) -> list[Array]:
    settings = settings if term.scale is None else settings._replace(scale=term.scale)
    wide = accumulation_dtype(term.values.dtype)
    *numbers, decay = jax.tree.map(lambda setting: jnp.asarray(setting, wide), settings)
    operands = _Operands(term._replace(scale=None), jnp.stack(numbers), arrays, origin, decay)
    return _step(operands, caller=caller, rule=rule)


def step_rows(
    rule: Rule, term: Term, settings: Settings, arrays: Arrays, count: Array, caller: Caller
) -> Arrays:
    """`count` numbers the step."""
    origin = noise_origin(count, arrays.table.dtype)
    return jax.tree.unflatten(
        jax.tree.structure(arrays), _bind(rule, term, settings, arrays, origin, caller)
    )


def square_norm(term: Term, rows: int, caller: Caller) -> Array:
    """Of the gradient that `term` sums to, in the accumulation dtype."""
    arrays = Arrays(jnp.zeros((rows, 0), term.values.dtype), None, None)
    return _bind(Rule.SQUARE_NORM, term, Settings(), arrays, None, caller)[0]


def coalesce(term: Term, rows: int, caller: Caller) -> tuple[Array, Array]:
    """The sorted rows that have entries, padded with `rows`, and their sums, not yet rounded."""
    term, dtype = listed(term, rows), index_dtype(rows, term.ids.size)
    size = jax.core.min_dim(rows, term.ids.size)
    keys = jnp.where(term.ids < 0, rows, term.ids).astype(dtype)
    keys, order = lax.sort((keys, jnp.arange(keys.size, dtype=dtype)), num_keys=1, is_stable=True)
    is_first = jnp.diff(keys, prepend=jnp.full(1, -1, dtype)) != 0
    slots = jnp.where(keys < rows, jnp.cumsum(is_first, dtype=dtype) - 1, size)
    unique = jnp.full(size, rows, dtype).at[slots].set(keys, mode="drop", indices_are_sorted=True)
    assert term.sources is not None and term.weights is not None
    entries = Entries(
        Side(Addressing.INDICES, (term.sources[order],)),
        Side(Addressing.SORTED_INDICES, (slots,)),
        term.weights[order, None],
    )
    values = term.values.astype(term.weights.dtype)[:, None]
    return unique, sum_rows(values, entries, (size, *values.shape[1:]), caller)[:, 0]


def _updated(
    rule: Rule, settings: Settings, gradient: Array, old: Arrays, width_axes: Axes
) -> Arrays:
    """The formulas of src/rows/optimizer_rules.h. The table is not yet rounded."""
    table, means, squares = old
    change = settings.gradient_rate * gradient
    if means is not None and squares is not None:
        means += settings.mean_share * (gradient - means)
        squares += settings.square_share * (gradient**2 - squares)
        change += settings.mean_rate * means
        change /= jnp.sqrt(squares + settings.eps_root) + settings.eps
    elif squares is not None:
        if rule is Rule.ROWWISE_ADAGRAD:
            squares += lax.pmean((gradient**2).mean(axis=1, keepdims=True), width_axes)
        else:
            squares += gradient**2
        change *= jnp.where(squares > 0, lax.rsqrt(squares + settings.eps_root), 0)
    table = table.astype(change.dtype)
    change = change if settings.decay is None else change + settings.decay * table
    return Arrays(table - change, means, squares)


def _composed(
    operands: _Operands, *, rule: Rule, caller: Caller, width_axes: Axes = ()
) -> list[Array]:
    """`width_axes` divide the columns, if this is one shard."""
    settings = Settings(*operands.settings)._replace(decay=operands.decay)
    rows = operands.arrays.table.shape[0]
    unique, gradient = coalesce(operands.term, rows, caller)
    gradient *= settings.scale
    if rule is Rule.SQUARE_NORM:
        return [jnp.sum(gradient**2)]
    named = Side(Addressing.INDICES, (unique,))

    def as_rows(array: Array) -> Array:
        return array[:, None, None] if array.ndim == 1 else array[:, None]

    def read(array: Array) -> Array:
        shape = (unique.size, *as_rows(array).shape[1:])
        return sum_rows(as_rows(array), Entries(named, BY_POSITION), shape, caller)[:, 0]

    def write(array: Array, new: Array) -> Array:
        written = overwrite_rows(as_rows(array), new[:, None], Entries(BY_POSITION, named), caller)
        return written.reshape(array.shape)

    old = jax.tree.map(read, operands.arrays)
    if old.squares is not None:
        # The padding is not written, but a root of its zeros would put NaN into derivatives.
        old = old._replace(squares=jnp.where((unique < rows)[:, None], old.squares, 1))
    new = _updated(rule, settings, gradient, old, width_axes)
    if operands.noise_origin is not None:
        noise = noise_for(operands.noise_origin, unique, gradient.shape[1])
        new = new._replace(table=rounded_at_random(new.table, noise, old.table.dtype))
    # Else XLA fuses the reads into the writes, and copies a whole array to keep them apart.
    new = lax.optimization_barrier(new)
    return jax.tree.leaves(jax.tree.map(write, operands.arrays, new))


class _Step(Primitive):
    name = "jaxops_step_rows"

    def results(self, operands: _Operands, *, rule: Rule) -> list[ShapeDtypeStruct]:
        if rule is Rule.SQUARE_NORM:
            return [ShapeDtypeStruct((), operands.settings.dtype)]
        return [ShapeDtypeStruct(a.shape, a.dtype) for a in jax.tree.leaves(operands.arrays)]

    def dtype(self, operands: _Operands) -> np.dtype:
        return operands.term.values.dtype

    def compute(self, operands: _Operands, *, native: bool, rule: Rule) -> list[Array]:
        term, settings, arrays, origin, decay = operands
        # The kernel counts in 32 bits, and needs room to step past the end of a row.
        sizes = term.ids.size, term.values.shape[0], 2 * term.values.shape[1], arrays.table.shape[0]
        if not native or any(isinstance(size, int) and size >= INT32_MAX for size in sizes):
            caller = Caller(rule.name.lower(), "native" if native else "xla")
            return _composed(operands, rule=rule, caller=caller)
        if rule is Rule.SQUARE_NORM:
            by_entry = jnp.zeros(term.ids.size, settings.dtype)
            return [ffi.step_rows(term, settings, arrays._replace(squares=by_entry), rule)[2].sum()]
        return jax.tree.leaves(ffi.step_rows(term, settings, arrays, rule, origin, decay))

    def always_gathers(self, operands: _Operands, **params: Any) -> bool:
        return True

    def on_shards(
        self, operands: _Operands, split: Split, *, caller: Caller, rule: Rule
    ) -> OnShards:
        """Each device gets all entries, for its own columns, and keeps those of its own rows."""
        total, width = operands.arrays.table.shape[0], operands.term.values.shape[1]
        row_axes, width_axes = split.dividing(split.rows, total), split.dividing(split.width, width)
        specs = jax.tree.map(lambda _: jax.P(), operands)
        arrays = jax.tree.map(lambda a: spec_of(*(row_axes, width_axes)[: a.ndim]), operands.arrays)
        specs = specs._replace(
            term=specs.term._replace(values=spec_of((), width_axes)), arrays=arrays
        )

        def compute(operands: _Operands) -> list[Array]:
            if row_axes:
                ids, _ = own_ids(operands.term.ids, row_axes, len(operands.arrays.table), total)
                operands = operands._replace(term=operands.term._replace(ids=ids))
            if (origin := operands.noise_origin) is not None:
                pairs = zip((row_axes, width_axes), operands.arrays.table.shape, strict=True)
                for which, (axes, size) in enumerate(pairs, 1):
                    origin = origin.at[which].add(first_index(axes, size, np.uint32) if axes else 0)
                operands = operands._replace(noise_origin=origin)
            if rule is Rule.ROWWISE_ADAGRAD and width_axes:
                return _composed(operands, rule=rule, caller=caller, width_axes=width_axes)
            results = self(operands, caller=caller, rule=rule)
            return lax.psum(results, row_axes + width_axes) if rule is Rule.SQUARE_NORM else results

        results = [jax.P()] if rule is Rule.SQUARE_NORM else jax.tree.leaves(arrays)
        return OnShards(compute, specs, results)

    def batch(self, operands: _Operands, size: int, **params: Any) -> list[Array]:
        axes = jax.tree.map(lambda array: 0 if array.shape[0] == size else None, operands)
        squeezed = jax.tree.map(
            lambda array: array if array.shape[0] == size else array[0], operands
        )
        return jax.vmap(lambda example: _composed(example, **params), [axes])(squeezed)

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        composed = functools.partial(_composed, **params)
        return self(operands, **params), push_forward(composed, operands, tangents)


_step = _Step()
