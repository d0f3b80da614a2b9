"""Pytrees of parameters in which some leaves are sparse tables, and their gradients."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.primitives.rows.terms import term_of_dense
from jaxops._src.sparse.extraction import pull_back_rows
from jaxops._src.sparse.gradient import RowGradient, check_table, from_terms
from jaxops._src.sparse.held import matrix_shape

PyTree: TypeAlias = Any


def with_leaves(like: PyTree, leaves: Iterable[object]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def is_rows(value: object) -> bool:
    return isinstance(value, RowGradient)


def check_optax(op: str, tx: object) -> None:
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(f"{op}: tx must be an Optax optimizer, got {type(tx).__name__}")


def check_any_table(op: str, table: Array) -> None:
    """`check_table`, for any rank from 1."""
    check_table(op, jax.ShapeDtypeStruct(matrix_shape(jnp.shape(table)), jnp.result_type(table)))


def as_matrix(table: Array) -> Array:
    return table if table.ndim == 2 else table.reshape(matrix_shape(table.shape))


def as_row_gradient(op: str, name: str, gradient: Array | RowGradient, table: Array) -> RowGradient:
    """Of a dense gradient, the rows that are all zero count as not looked up."""
    shape = matrix_shape(table.shape)
    if isinstance(gradient, RowGradient):
        if gradient.shape[-2:] == shape:
            return gradient
    elif gradient.shape == table.shape:
        matrix = as_matrix(jnp.asarray(gradient))
        return from_terms([term_of_dense(matrix)], jax.typeof(matrix))
    raise ValueError(
        f"{op}: the gradient of {name} must be of a table of shape {table.shape}, got "
        f"{gradient.shape}"
    )


def _has_equinox_modules(params: PyTree) -> bool:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(params, lambda node: isinstance(node, module))
    return any(isinstance(node, module) for node in nodes)


def _marks(op: str, tables: PyTree, params: PyTree) -> list[bool]:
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

    def __init__(self, op: str, params: PyTree, tables: PyTree) -> None:
        pairs = jax.tree.leaves_with_path(params)
        self._op = op
        self._tree: PyTree = jax.tree.structure(params)
        self._leaves = [leaf for _, leaf in pairs]
        kinds: tuple[type, ...] = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
        # Equinox keeps settings, such as a dropout's rate, as Python floats.
        if not _has_equinox_modules(params):
            kinds += (float,)
        self._is_float = [
            isinstance(leaf, kinds) and is_inexact(jnp.result_type(leaf)) for leaf in self._leaves
        ]
        self._places: dict[str, int] = {}
        marks = _marks(op, tables, params)
        for place, (path, leaf) in enumerate(pairs):
            if marks[place] and isinstance(leaf, kinds):
                name = jax.tree_util.keystr(path, simple=True, separator="/") or "table"
                check_any_table(f"{op}, at {name}", self._leaves[place])
                self._places[f"{name}#{place}" if name in self._places else name] = place

    def split(self, tree: PyTree = None) -> tuple[dict[str, PyTree], PyTree]:
        """The tables by name, and the tree with None for all but the other floats. `tree` is by
        default the parameters, or else one like them."""
        leaves = self._leaves if tree is None else self._tree.flatten_up_to(tree)
        places = set(self._places.values())
        others = [
            leaf if self._is_float[place] and place not in places else None
            for place, leaf in enumerate(leaves)
        ]
        tables = {name: leaves[place] for name, place in self._places.items()}
        return tables, self._tree.unflatten(others)

    def split_gradients(self, gradients: PyTree) -> tuple[dict[str, Array | RowGradient], PyTree]:
        """As `split`, for an optimizer that was given them."""
        try:
            tables, others = self.split(gradients)
        except ValueError as error:
            raise ValueError(
                f"{self._op}: gradients must be a tree like the parameters. {error}"
            ) from error
        has_more_tables = any(map(is_rows, jax.tree.leaves(others, is_rows)))
        if has_more_tables or any(gradient is None for gradient in tables.values()):
            raise ValueError(
                f"{self._op}: give it the same tables as value_and_grad. It has {sorted(tables)}"
            )
        return tables, others

    def join(self, others: PyTree, tables: Mapping[str, PyTree]) -> PyTree:
        """Undoes `split`, with None for what has no gradient."""
        leaves = self._tree.flatten_up_to(others)
        for name, table in tables.items():
            leaves[self._places[name]] = table
        return self._tree.unflatten(leaves)

    def floats(self) -> PyTree:
        """The parameters, with None for what has no gradient."""
        tables, others = self.split()
        return self.join(others, tables)

    def table_leaves(self) -> dict[str, int]:
        """Each table's place among the leaves of `floats`."""
        return {name: sum(self._is_float[:place]) for name, place in self._places.items()}

    def replaced(self, others: PyTree, tables: Mapping[str, Array]) -> PyTree:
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

        def pure(matrices: list[Array], others: PyTree) -> tuple[Array, PyTree]:
            pairs = zip(named.items(), matrices, strict=True)
            shaped = {name: matrix.reshape(table.shape) for (name, table), matrix in pairs}
            return loss_and_aux(f(parameters.replaced(others, shaped), *args, **kwargs), has_aux)

        matrices = [as_matrix(table) for table in named.values()]
        loss, pull_back, aux = jax.vjp(pure, matrices, others, has_aux=True)
        _check_loss(loss)
        rows, others = pull_back_rows(pull_back, jnp.ones_like(loss), [*named])
        gradients = parameters.join(others, dict(zip(named, rows, strict=True)))
        return (loss, aux) if has_aux else loss, gradients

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


def scaled(gradients: PyTree, scalar: ArrayLike) -> PyTree:
    def scale(gradient: Array | RowGradient) -> Array | RowGradient:
        if isinstance(gradient, RowGradient):
            return gradient * scalar
        wide = accumulation_dtype(gradient.dtype)
        return (gradient.astype(wide) * jnp.asarray(scalar, wide)).astype(gradient.dtype)

    return jax.tree.map(scale, gradients, is_leaf=is_rows)


def global_norm(gradients: PyTree) -> Array:
    """As `optax.tree.norm`, for a pytree that may hold `RowGradient`s. It is float32 or wider."""

    def square(gradient: Array | RowGradient) -> Array:
        if isinstance(gradient, RowGradient):
            return gradient.norm() ** 2
        wide = accumulation_dtype(jnp.result_type(gradient))
        return jnp.sum(jnp.abs(jnp.asarray(gradient, wide)) ** 2)

    squares = [square(gradient) for gradient in jax.tree.leaves(gradients, is_rows)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.sqrt(sum(squares, 0.0))
