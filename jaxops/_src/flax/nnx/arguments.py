"""Takes the NNX objects among a call's arguments into another trace, and their changes back."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _contents(variable: Any) -> list[Any]:
    """Flattened, since a variable may hold a dict that changes in place, as `nnx.capture`'s do."""
    leaves, tree = jax.tree.flatten(variable)
    return [tree, *leaves]


def _has_changed(before: list[Any] | None, variable: Any) -> bool:
    now = _contents(variable)
    return not (before and before[0] == now[0] and all(map(operator.is_, before[1:], now[1:])))


class Arguments:
    """`nodes` are split together, so that what they share stays shared."""

    def __init__(self, arguments: Any) -> None:
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(arguments, is_leaf=_is_node)
        self.nodes = {i: leaf for i, leaf in enumerate(self._leaves) if _is_node(leaf)}

    def with_nodes(self, nodes: dict[int, Any]) -> Any:
        return self._tree.unflatten(nodes.get(i, leaf) for i, leaf in enumerate(self._leaves))


def with_changes(function: Callable[[], Any], nodes: Any) -> tuple[Any, Any]:
    """Its result, and the state of the variables in `nodes` that it changed."""
    before = {path: _contents(v) for path, v in nnx.to_flat_state(nnx.state(nodes))}
    return function(), nnx.state(nodes, lambda path, v: _has_changed(before.get(path), v))


def call_in_own_trace(run: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    """Calls `fn` within `run`, which traces the function that it is given."""
    if inspect.ismethod(fn):
        args, fn = (fn.__self__, *args), fn.__func__
    arguments = Arguments((fn, args, kwargs))
    if not arguments.nodes:
        return run(lambda: fn(*args, **kwargs))
    graph, state = nnx.split(arguments.nodes)

    def pure() -> Any:
        fn, args, kwargs = arguments.with_nodes(own := nnx.merge(graph, state, copy=True))
        return with_changes(lambda: fn(*args, **kwargs), own)

    out, changed = run(pure)
    nnx.update(arguments.nodes, changed)
    return out
