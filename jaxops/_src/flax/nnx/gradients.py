"""`value_and_grad` for models with sparse tables."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.flax.nnx.arguments import Arguments, with_changes
from jaxops._src.sparse.extraction import pull_back_rows
from jaxops._src.sparse.gradient import RowGradient, check_table


def is_sparse(path: Any, variable: Any) -> bool:
    """An NNX filter."""
    return isinstance(variable, nnx.Variable) and bool(variable.get_metadata().get("sparse"))


def name_of(path: Any) -> str:
    return "/".join(map(str, path))


def _is_rows(value: Any) -> bool:
    return isinstance(value, RowGradient)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Gradients:
    """What `nnx.grad` gives, with a `RowGradient` for each sparse table.

    Use `a + b`, `scalar * a` and `a / scalar` to accumulate. `jax.tree.map` and Optax would meet
    ids, and raise.
    """

    state: nnx.State[Any, Any]

    __array_ufunc__ = None  # so that a NumPy scalar leaves `*` to us

    def _map(self, of_rows: Callable[..., Any], of_array: Callable[..., Any], *others: Any) -> Any:
        def apply(first: Any, *rest: Any) -> Any:
            return (of_rows if _is_rows(first) else of_array)(first, *rest)

        return jax.tree.map(apply, self.state, *others, is_leaf=_is_rows)

    def __getitem__(self, name: Any) -> Any:
        return self.state[name]

    def __add__(self, other: Any) -> "Gradients":
        if isinstance(other, int) and other == 0:  # as `sum` starts
            return self
        if not isinstance(other, Gradients):
            raise TypeError(f"Gradients can be added only to others, got {type(other).__name__}")
        return Gradients(self._map(operator.add, operator.add, other.state))

    __radd__ = __add__

    def __mul__(self, scalar: Any) -> "Gradients":
        def scaled(array: Array) -> Array:
            wide = accumulation_dtype(array.dtype)
            return (array.astype(wide) * jnp.asarray(scalar, wide)).astype(array.dtype)

        return Gradients(self._map(lambda rows: rows * scalar, scaled))

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> "Gradients":
        return self * (1 / scalar)

    def sum(self) -> "Gradients":
        """Adds up the gradients that one `vmap` or `scan` stacked."""
        return Gradients(self._map(RowGradient.sum, lambda array: array.sum(axis=0)))

    def norm(self) -> Array:
        """The global norm, in float32 or wider."""

        def square(array: Array) -> Array:
            return jnp.sum(jnp.abs(array.astype(accumulation_dtype(array.dtype))) ** 2)

        squares = jax.tree.leaves(self._map(lambda rows: rows.norm() ** 2, square))
        with jax.numpy_dtype_promotion("standard"):
            return jnp.sqrt(sum(squares, 0.0))

    def to_dense(self) -> nnx.State[Any, Any]:
        """What `nnx.grad` gives."""
        return self._map(RowGradient.to_dense, lambda array: array)


def value_and_grad(
    f: Callable[..., Any], *, has_aux: bool = False, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., tuple[Any, Gradients]]:
    """As `nnx.value_and_grad`, but a table with `sparse=True` gets a `RowGradient`.

    Args:
        f: Takes the model first, and returns a scalar. Changes to NNX arguments are kept.
        has_aux: Whether `f` returns a pair, of which the first is that scalar.
        wrt: Which of the model's variables get gradients.
    """

    @functools.wraps(f)
    def wrapped(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Gradients]:
        arguments = Arguments((args, kwargs))
        nodes = (model, arguments.nodes)
        is_wanted = nnx.filterlib.to_predicate(wrt)
        in_model = nnx.All(lambda path, _: path[0] == 0, lambda path, v: is_wanted(path[1:], v))
        graph, *states = nnx.split(nodes, nnx.All(in_model, is_sparse), in_model, ...)
        tables, dense, rest = states
        for path, table in nnx.to_flat_state(tables):
            check_table(f"value_and_grad, at {name_of(path[1:])}", table[...])

        def pure(tables: Any, dense: Any) -> tuple[Array, Any]:
            own = nnx.merge(graph, tables, dense, rest, copy=True)
            args, kwargs = arguments.with_nodes(own[1])
            out, changed = with_changes(lambda: f(own[0], *args, **kwargs), own)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(
                    f"value_and_grad: with has_aux, f must return a pair, got {out!r:.80}"
                )
            loss, aux = out if has_aux else (out, None)
            return loss, (aux, changed)

        loss, pull_back, (aux, changed) = jax.vjp(pure, tables, dense, has_aux=True)
        _check_loss(loss)
        nnx.update(nodes, changed)
        state = nnx.merge_state(*pull_back_rows(pull_back, jnp.ones_like(loss)))
        return (loss, aux) if has_aux else loss, Gradients(state[0] if state else state)

    return wrapped


def _check_loss(loss: Any) -> None:
    if not (
        isinstance(loss, Array) and loss.shape == () and jnp.issubdtype(loss.dtype, jnp.floating)
    ):
        got = jax.tree.map(lambda array: jax.typeof(array).str_short(), loss)
        raise TypeError(
            f"value_and_grad: f must return a real scalar, or with has_aux=True a pair, got {got}"
        )


def grad(
    f: Callable[..., Any], *, has_aux: bool = False, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., Any]:
    """As `value_and_grad`, but returns the `Gradients`, or with `has_aux` those and the rest."""
    both = value_and_grad(f, has_aux=has_aux, wrt=wrt)

    @functools.wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        out, gradients = both(*args, **kwargs)
        return (gradients, out[1]) if has_aux else gradients

    return wrapped
