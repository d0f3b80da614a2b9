"""`value_and_grad` for models with sparse tables."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from jaxops._src.flax.nnx.arguments import Crossing, pick_nodes
from jaxops._src.sparse import trees
from jaxops._src.sparse.gradient import RowGradient


def is_sparse(path: Any, variable: Any) -> bool:
    """An NNX filter."""
    return isinstance(variable, nnx.Variable) and bool(variable.get_metadata().get("sparse"))


def name_of(path: Any) -> str:
    return "/".join(map(str, path))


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
            return (of_rows if trees.is_rows(first) else of_array)(first, *rest)

        return jax.tree.map(apply, self.state, *others, is_leaf=trees.is_rows)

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
        return Gradients(trees.scaled(self.state, scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> "Gradients":
        return self * (1 / scalar)

    def sum(self) -> "Gradients":
        """Adds up the gradients that one `vmap` or `scan` stacked."""
        return Gradients(self._map(RowGradient.sum, lambda array: array.sum(axis=0)))

    def norm(self) -> Array:
        """The global norm, in float32 or wider."""
        return trees.global_norm(self.state)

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
        nodes, rebuild = pick_nodes((args, kwargs))
        is_wanted = nnx.filterlib.to_predicate(wrt)
        in_model = nnx.All(lambda path, _: path[0] == 0, lambda path, v: is_wanted(path[1:], v))
        crossing = Crossing((model, nodes), nnx.All(in_model, is_sparse), in_model, ...)

        def on_copies(copies: Any) -> Any:
            model_copy, node_copies = copies
            args, kwargs = rebuild(iter(node_copies))
            return f(model_copy, *args, **kwargs)

        def pure(params: Any, rest: Any) -> tuple[Array, Any]:
            out, changes = crossing.call(on_copies, *params, rest)
            loss, aux = trees.loss_and_aux(out, has_aux)
            return loss, (aux, changes)

        with crossing.states() as (tables, dense, rest):
            for path, table in nnx.to_flat_state(tables):
                trees.check_any_table(f"value_and_grad, at {name_of(path[1:])}", table[...])
            (loss, (aux, changes)), gradients = trees.value_and_grad(
                pure, (True, False), has_aux=True
            )((tables, dense), rest)
            aux = crossing.finish(aux, changes)
        state = nnx.merge_state(*gradients)
        return (loss, aux) if has_aux else loss, Gradients(state[0] if state else state)

    return wrapped


def grad(
    f: Callable[..., Any], *, has_aux: bool = False, wrt: nnx.filterlib.Filter = nnx.Param
) -> Callable[..., Any]:
    """As `value_and_grad`, but returns the `Gradients`, or with `has_aux` those and the rest."""
    return trees.without_value(value_and_grad(f, has_aux=has_aux, wrt=wrt), has_aux)
