"""Takes some leaves out of a caller's values, and puts others in their place."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

# Builds the same tree around other leaves.
Rebuild = Callable[[Iterator[Any]], Any]


def pick(
    tree: Any, is_wanted: Callable[[Any], bool], *, keeps_the_rest: bool = False
) -> tuple[list[Any], Rebuild]:
    """Unlike `jax.tree.flatten`, it sorts no dict.

    With `keeps_the_rest`, a container that holds nothing wanted stays the same object.
    """
    if is_wanted(tree):
        return [tree], next
    children, join = _split(tree)
    if children and children[0] is tree:
        return [], lambda _: tree
    picks = [pick(child, is_wanted, keeps_the_rest=keeps_the_rest) for child in children]
    leaves = [leaf for found, _ in picks for leaf in found]
    if keeps_the_rest and not leaves:
        return [], lambda _: tree
    rebuilds = [rebuild for _, rebuild in picks]
    return leaves, lambda new: join([rebuild(new) for rebuild in rebuilds])


def _split(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Its children, and what joins such children. A leaf is its own only child."""
    if type(tree) is dict:
        keys = list(tree)
        return list(tree.values()), lambda children: dict(zip(keys, children, strict=True))
    children, structure = jax.tree.flatten(tree, is_leaf=lambda child: child is not tree)
    return children, functools.partial(jax.tree.unflatten, structure)


def as_arguments(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
    """The same call, with what a method or a partial function is bound to among its arguments."""
    if inspect.ismethod(fn):
        return as_arguments(fn.__func__, (fn.__self__, *args), kwargs)
    if type(fn) is functools.partial:
        return as_arguments(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})
    return fn, args, kwargs
