"""Takes the NNX objects among a call's arguments into another trace, and their changes back."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from jaxops._src.core.picking import Rebuild, as_arguments, pick


def pick_nodes(tree: Any) -> tuple[list[Any], Rebuild]:
    return pick(tree, lambda leaf: isinstance(leaf, nnx.Pytree | nnx.Variable), keeps_the_rest=True)


def _contents(variable: Any) -> list[Any]:
    """Flattened, since a variable may hold a dict that changes in place, as `nnx.capture`'s do."""
    leaves, tree = jax.tree.flatten(variable)
    return [tree, *leaves]


def _has_changed(before: list[Any], variable: Any) -> bool:
    now = _contents(variable)
    return before[0] != now[0] or not all(map(operator.is_, before[1:], now[1:]))


@jax.tree_util.register_static
class _Returned:
    """Stands for a node in a result, while that travels with the arguments' changes."""


class Crossing:
    """`nodes` are split together, so that what they share stays shared."""

    def __init__(self, nodes: Any, *filters: Any) -> None:
        self._nodes, self._filters = nodes, filters

    @contextlib.contextmanager
    def states(self) -> Iterator[list[Any]]:
        """One for each filter. `call` and then `finish` belong inside it."""
        with nnx.update_context(self):
            with nnx.split_context(self) as context:
                self._graph, *states = context.split(self._nodes, *self._filters)
            yield states

    def call(self, function: Callable[[Any], Any], *states: Any) -> tuple[Any, Any]:
        """In the other trace, on copies of the nodes. Also returns what it changed in them."""
        with nnx.merge_context(self, True) as context:
            copies = context.merge(self._graph, *states)
        graph, state = nnx.split(copies)
        before = {path: _contents(variable) for path, variable in nnx.to_flat_state(state)}
        out = function(copies)
        now, state = nnx.split(copies)
        returned, rebuild = pick(out, lambda value: isinstance(value, nnx.Pytree))
        known = {id(node) for _, node in nnx.iter_graph(copies)} if returned else set()
        self._is_whole = now != graph or not known.isdisjoint(map(id, returned))
        if self._is_whole:
            with nnx.split_context(self) as context:
                return rebuild(itertools.repeat(_Returned())), context.split((copies, returned))
        # The others are not written back, since they may belong to a trace further out.
        return out, nnx.filter_state(state, lambda path, v: _has_changed(before[path], v))

    def finish(self, out: Any, changes: Any) -> Any:
        """Takes what `call` returned, back in the first trace."""
        if not self._is_whole:
            nnx.update(self._nodes, changes)
            return out
        with nnx.merge_context(self, False) as context:
            _, returned = context.merge(*changes)
        return pick(out, lambda value: isinstance(value, _Returned))[1](iter(returned))


def call_in_other_trace(run: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    """Calls `fn` within `run`, which traces the function that it is given."""
    nodes, rebuild = pick_nodes(as_arguments(fn, args, kwargs))

    def on_copies(copies: Any) -> Any:
        fn, args, kwargs = rebuild(iter(copies))
        return fn(*args, **kwargs)

    with (crossing := Crossing(nodes)).states() as states:
        return crossing.finish(*run(lambda: crossing.call(on_copies, *states)))
