"""A table's gradient that stays factored until an optimizer sums it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, check_countable
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.core.sharding import axes_of, spec_of
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives.rows import optimizer, sum_rows, terms
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse import misuse


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowGradient:
    """The gradient of a table, as the cotangents and ids of its lookups.

    It is a pytree, so it passes through `jit`. Its leaves hold ids, so arithmetic by `jax.tree.map`
    or Optax raises. Use `a + b`, `a - b`, `scalar * a` and `a / scalar` instead.
    """

    _terms: tuple[Term, ...]
    # Both are empty. One is [rows, 0, width] in the table's dtype and sharding, so that sizes may
    # be symbolic. The other is of random keys, whose dtype refuses arithmetic: see misuse.py.
    _like: Array
    _guard: misuse.Guard

    __array_ufunc__ = None  # so that a NumPy scalar leaves `*` to us

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's, after any axes that `vmap` or `scan` stacked gradients along."""
        return (*self._like.shape[:-2], self._like.shape[-1])

    @property
    def dtype(self) -> np.dtype:
        return self._like.dtype

    def __repr__(self) -> str:
        ids = sum(term.ids.size for term in self._terms)
        return f"RowGradient(shape={self.shape}, dtype={self.dtype}, ids={ids})"

    def __add__(self, other: Any) -> "RowGradient":
        if isinstance(other, int) and other == 0:  # as `sum` starts
            return self
        if not isinstance(other, RowGradient):
            raise misuse.error(f"be added to a {type(other).__name__}, but only to another")
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            raise ValueError(f"RowGradients must be of one table to be added, got {self}, {other}")
        return _with_terms(self, self._terms + other._terms)

    __radd__ = __add__

    def __neg__(self) -> "RowGradient":
        return self * -1

    def __sub__(self, other: Any) -> "RowGradient":
        return self + -other

    def __rsub__(self, other: Any) -> "RowGradient":
        return -self + other

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise misuse.error("be used as an array")

    def __mul__(self, scalar: Any) -> "RowGradient":
        scale = jnp.full(self.shape[:-2], _checked_factor(scalar), accumulation_dtype(self.dtype))
        scaled = (
            t._replace(scale=scale if t.scale is None else t.scale * scale) for t in self._terms
        )
        return _with_terms(self, scaled)

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> "RowGradient":
        if isinstance(scalar, int | float):
            return self * (1 / scalar)
        # The reciprocal of a half-precision number would be rounded to half precision.
        return self * (1 / _checked_factor(scalar).astype(accumulation_dtype(self.dtype)))

    def sum(self, axis: int | None = None) -> "RowGradient":
        """Adds up the gradients that `vmap` or `scan` stacked. As for an array, `axis=0` does that
        for a stack with one axis."""
        if axis is not None and (axis != 0 or len(self.shape) != 3):
            raise ValueError(
                f"RowGradient: sum takes only axis 0 of a stack, got {axis} for {self}"
            )
        return self if len(self.shape) == 2 else _sum(self)

    def to_dense(self, *, implementation: Implementation = None) -> Array:
        """The gradient as `jax.grad` would give it."""
        return _to_dense(self, caller=validate.make_caller("to_dense", implementation))

    def coalesce(self, *, implementation: Implementation = None) -> tuple[Array, Array]:
        """The sorted, unique rows that were looked up, and each one's gradient.

        Their length is the number of ids or the table's rows, whichever is less. The rows are
        padded with the table's row count, and the gradients with zeros.
        """
        return _coalesce(self, caller=validate.make_caller("coalesce", implementation))

    def norm(self, *, implementation: Implementation = None) -> Array:
        """That of `to_dense()`, in float32 or wider, at a cost that follows the ids."""
        return _norm(self, caller=validate.make_caller("norm", implementation))


def _checked_factor(scalar: validate.Input) -> Array:
    factor = validate.as_data("RowGradient", "a factor", scalar)
    validate.check_shape("RowGradient", "a factor", factor, (), "a scalar")
    if jnp.iscomplexobj(factor):
        raise TypeError(f"RowGradient: a factor must be real, got dtype {factor.dtype}")
    return factor


def _with_terms(gradient: RowGradient, parts: Iterable[Term]) -> RowGradient:
    """Under `shard_map` all leaves vary alike, as a collective needs."""
    leaves, tree = jax.tree.flatten((tuple(parts), gradient._like, gradient._guard))
    return RowGradient(*jax.tree.unflatten(tree, vary_together(leaves)))


_Children = tuple[tuple[Term, ...], Array, misuse.Guard]


def _sample(children: _Children) -> misuse.Sample:
    parts, like, guard = children
    has_term = isinstance(parts, tuple) and len(parts) > 0 and isinstance(parts[0], Term)
    ids = parts[0].ids if has_term else None
    keys, booleans = guard if type(guard) is tuple else (guard, None)
    return misuse.Sample(keys, ids, like, booleans)


def _flatten(gradient: RowGradient) -> tuple[_Children, misuse.Origin]:
    children = gradient._terms, gradient._like, gradient._guard
    return children, misuse.Origin(_sample(children))


def _flatten_with_keys(gradient: RowGradient) -> tuple[list[tuple[object, object]], misuse.Origin]:
    children, origin = _flatten(gradient)
    keys = (jax.tree_util.GetAttrKey(field.name) for field in dataclasses.fields(gradient))
    return list(zip(keys, children, strict=True)), origin


def _unflatten(origin: misuse.Origin, children: Iterable[Any]) -> RowGradient:
    parts, like, guard = children
    origin.check(_sample((parts, like, guard)))
    return RowGradient(parts, like, guard)


jax.tree_util.register_pytree_with_keys(RowGradient, _flatten_with_keys, _unflatten, _flatten)
jax.export.register_pytree_node_serialization(
    RowGradient,
    serialized_name="jaxops.sparse.RowGradient",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: misuse.Origin(),
    from_children=lambda aux_data, children: _unflatten(aux_data, children),
)


def check_table(op: str, table: Any) -> None:
    validate.check_rank(op, "table", table, ["rows", "width"])
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"{op}: table must be of real floats, got dtype {table.dtype}")
    check_countable(op, "rows", table.shape[0])


def from_terms(parts: Iterable[Term], table: Any) -> RowGradient:
    """`table` is an abstract value."""
    (rows, width), sharding = table.shape, None
    if table.sharding is not None and any(spec := table.sharding.spec.partitions):
        sharding = table.sharding.update(spec=jax.P(spec[0], None, spec[1]))
    like = jnp.zeros((rows, 0, width), table.dtype, out_sharding=sharding)
    return _with_terms(RowGradient((), like, misuse.new_guard()), parts)


def only_if(condition: Array, gradient: RowGradient) -> RowGradient:
    """Otherwise it names no row, so that a step changes none."""
    kept = (t._replace(ids=jnp.where(condition, t.ids, -1)) for t in gradient._terms)
    return _with_terms(gradient, kept)


def as_term(op: str, gradient: RowGradient) -> Term:
    if len(gradient.shape) != 2:
        raise ValueError(
            f"{op}: the RowGradient is a stack of shape {gradient.shape}. Call sum() to add it up, "
            "or use vmap."
        )
    rows, width = gradient.shape
    check_countable(op, "ids", sum(term.ids.size for term in gradient._terms))
    check_countable(op, "cotangent rows", sum(term.values.shape[0] for term in gradient._terms))
    nothing = Term(jnp.zeros((0, width), gradient.dtype), jnp.zeros(0, np.int32))
    return terms.joined(gradient._terms or [nothing], rows)


def _specs_of_sum(stack: RowGradient) -> Any:
    return RowGradient(jax.P(), spec_of(*axes_of(stack._like)[-3:]), jax.P())  # type: ignore[arg-type]


def _layout(gradient: RowGradient, **options: Any) -> Layout:
    *_, rows, _, width = axes_of(gradient._like)
    return spec_of(rows, width), {"rows": rows, "width": width}


@jitted(lambda stack: (_specs_of_sum(stack), {}))
def _sum(stack: RowGradient) -> RowGradient:
    *leading, rows, width = stack.shape

    def total(term: Term) -> Term:
        flat = jax.tree.map(lambda a: a.reshape(math.prod(leading), *a.shape[len(leading) :]), term)
        listed = jax.vmap(lambda example: terms.listed(example, rows))(flat)
        return terms.unstacked(listed)

    return from_terms(map(total, stack._terms), jax.ShapeDtypeStruct((rows, width), stack.dtype))


@jitted(_layout)
def _to_dense(gradient: RowGradient, *, caller: Caller) -> Array:
    term, (rows, width) = as_term(caller.op, gradient), gradient.shape
    term = term if term.scale is None else terms.listed(term, rows)
    return sum_rows(term.values[:, None], term.entries(), (rows, 1, width), caller)[:, 0]


@jitted(lambda gradient, **_: (jax.P(), {}))
def _coalesce(gradient: RowGradient, *, caller: Caller) -> tuple[Array, Array]:
    rows, values = optimizer.coalesce(as_term(caller.op, gradient), gradient.shape[0], caller)
    return rows, values.astype(gradient.dtype)


@jitted(lambda gradient, **_: (jax.P(), _layout(gradient)[1]))
def _norm(gradient: RowGradient, *, caller: Caller) -> Array:
    return jnp.sqrt(optimizer.square_norm(as_term(caller.op, gradient), gradient.shape[0], caller))
