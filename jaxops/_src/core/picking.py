"""Takes some leaves out of a caller's values, and puts others in their place."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

Rebuild = Callable[[Iterator[Any]], Any]


def pick(
    tree: Any, is_wanted: Callable[[Any], bool], *, keeps_the_rest: bool = False
) -> tuple[list[Any], Rebuild]:
    """Unlike `jax.tree.flatten`, it sorts no dict. With `keeps_the_rest`, a container that holds
    nothing wanted stays the same object."""
    if is_wanted(tree):
        return [tree], next
    structure: Any
    if is_dict := type(tree) is dict:
        children, structure = [*tree.values()], [*tree]
    else:
        children, structure = jax.tree.flatten(tree, is_leaf=lambda child: child is not tree)
    if children and children[0] is tree:
        return [], lambda _: tree
    picks = [pick(child, is_wanted, keeps_the_rest=keeps_the_rest) for child in children]
    leaves, parts = [leaf for own, _ in picks for leaf in own], [part for _, part in picks]
    if keeps_the_rest and not leaves:
        return [], lambda _: tree

    def rebuild(new: Iterator[Any]) -> Any:
        own = [part(new) for part in parts]
        return dict(zip(structure, own, strict=True)) if is_dict else structure.unflatten(own)

    return leaves, rebuild


def as_arguments(fn: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The same call, with what a method or a partial function is bound to among its arguments."""
    if inspect.ismethod(fn):
        return as_arguments(fn.__func__, (fn.__self__, *args), kwargs)
    if type(fn) is functools.partial:
        return as_arguments(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    return fn, args, kwargs
