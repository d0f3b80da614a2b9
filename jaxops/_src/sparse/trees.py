"""Pytrees of parameters in which some leaves are sparse tables, and their gradients."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.sparse.extraction import pull_back_rows
from jaxops._src.sparse.gradient import RowGradient, check_table


def is_rows(value: Any) -> bool:
    return isinstance(value, RowGradient)


def _has_equinox_modules(params: Any) -> bool:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    return any(
        isinstance(node, module)
        for node in jax.tree.leaves(params, lambda n: isinstance(n, module))
    )


def _marks(op: str, tables: Any, params: Any) -> list[bool]:
    # A mask of an Equinox module is callable too.
    is_function = callable(tables) and not any(
        isinstance(leaf, bool) for leaf in jax.tree.leaves(tables)
    )
    marks = tables(params) if is_function else tables
    if wrong := [leaf for leaf in jax.tree.leaves(marks) if not isinstance(leaf, bool | np.bool_)]:
        raise TypeError(f"{op}: tables must have True or False for leaves, got {wrong[0]!r:.60}")
    try:
        return jax.tree.leaves(jax.tree.broadcast(marks, params))
    except ValueError as error:
        raise ValueError(
            f"{op}: tables must be a prefix of the parameters' tree. {error}"
        ) from error


class Parameters:
    """Sorts a pytree's leaves into tables, other floats, and what has no gradient."""

    def __init__(self, op: str, params: Any, tables: Any) -> None:
        self._tree: Any
        pairs, self._tree = jax.tree.flatten_with_path(params)
        self._leaves = [leaf for _, leaf in pairs]
        # Equinox keeps settings, such as a dropout's rate, as Python floats.
        kinds: Any = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
        kinds = kinds if _has_equinox_modules(params) else kinds | float
        self._is_float = [
            isinstance(leaf, kinds) and is_inexact(jnp.result_type(leaf)) for leaf in self._leaves
        ]
        self._places: dict[str, int] = {}
        for i, ((path, leaf), is_marked) in enumerate(
            zip(pairs, _marks(op, tables, params), strict=True)
        ):
            if is_marked and isinstance(leaf, kinds):
                name = jax.tree_util.keystr(path, simple=True, separator="/") or "table"
                check_table(f"{op}, at {name}", jax.typeof(leaf))
                self._places[f"{name}#{i}" if name in self._places else name] = i

    def split(self, tree: Any = None) -> tuple[dict[str, Any], Any]:
        """The tables by name, and the tree with None for all but the other floats. `tree` is by
        default the parameters, or else one like them."""
        leaves = self._leaves if tree is None else self._tree.flatten_up_to(tree)
        places = set(self._places.values())
        others = (
            leaf if self._is_float[i] and i not in places else None for i, leaf in enumerate(leaves)
        )
        return {name: leaves[i] for name, i in self._places.items()}, self._tree.unflatten(others)

    def join(self, others: Any, tables: Mapping[str, Any]) -> Any:
        """Undoes `split`, with None for what has no gradient."""
        leaves = self._tree.flatten_up_to(others)
        for name, table in tables.items():
            leaves[self._places[name]] = table
        return self._tree.unflatten(leaves)

    def replaced(self, others: Any, tables: Mapping[str, Any]) -> Any:
        """The parameters with these floats."""
        pairs = zip(self._tree.flatten_up_to(self.join(others, tables)), self._leaves, strict=True)
        return self._tree.unflatten(old if new is None else new for new, old in pairs)


def _check_loss(loss: Any) -> None:
    if not (
        isinstance(loss, Array) and loss.shape == () and jnp.issubdtype(loss.dtype, jnp.floating)
    ):
        got = jax.tree.map(lambda array: jax.typeof(array).str_short(), loss)
        raise TypeError(
            f"value_and_grad: f must return a real scalar, or with has_aux=True a pair, got {got}"
        )


def loss_and_aux(out: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"value_and_grad: with has_aux, f must return a pair, got {out!r:.80}")
    return (out[0], out[1]) if has_aux else (out, None)


def value_and_grad(
    f: Callable[..., Any], tables: Any, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `jax.value_and_grad`, but each table's gradient is a `RowGradient`.

    Args:
        f: Takes a pytree of parameters first, such as a dict, Linen's variables or an Equinox
            module, and returns a scalar. A leaf that is no float array gets None for a gradient.
        tables: Marks the tables as an Optax mask does: a prefix of the parameters' tree with
            booleans for leaves, or a function of the parameters that returns one.
        has_aux: Whether `f` returns a pair, of which the first is that scalar.
    """

    @functools.wraps(f, updated=())
    def wrapped(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        parameters = Parameters("value_and_grad", params, tables)
        named, others = parameters.split()

        def pure(own: list[Array], others: Any) -> tuple[Any, Any]:
            whole = parameters.replaced(others, dict(zip(named, own, strict=True)))
            return loss_and_aux(f(whole, *args, **kwargs), has_aux)

        loss, pull_back, aux = jax.vjp(pure, [*named.values()], others, has_aux=True)
        _check_loss(loss)
        rows, others = pull_back_rows(pull_back, jnp.ones_like(loss), [*named])
        return (loss, aux) if has_aux else loss, parameters.join(
            others, dict(zip(named, rows, strict=True))
        )

    return wrapped


def without_value(both: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    @functools.wraps(both)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        out, gradients = both(*args, **kwargs)
        return (gradients, out[1]) if has_aux else gradients

    return wrapped


def grad(f: Callable[..., Any], tables: Any, *, has_aux: bool = False) -> Callable[..., Any]:
    """As `value_and_grad`, but returns the gradients, or with `has_aux` those and the rest."""
    return without_value(value_and_grad(f, tables, has_aux=has_aux), has_aux)


def scaled(gradients: Any, scalar: Any) -> Any:
    def one(own: Any) -> Any:
        if is_rows(own):
            return own * scalar
        wide = accumulation_dtype(own.dtype)
        return (own.astype(wide) * jnp.asarray(scalar, wide)).astype(own.dtype)

    return jax.tree.map(one, gradients, is_leaf=is_rows)


def global_norm(gradients: Any) -> Array:
    def square(own: Any) -> Array:
        if is_rows(own):
            return own.norm() ** 2
        return jnp.sum(jnp.abs(own.astype(accumulation_dtype(own.dtype))) ** 2)

    squares = [*map(square, jax.tree.leaves(gradients, is_rows))]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.sqrt(sum(squares, 0.0))
