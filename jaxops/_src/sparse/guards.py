"""Extends an Optax optimizer's guards to the sparse tables, which it does not otherwise see.

The optimizer is traced on the whole model, with a tiny stand-in for each table. What its results
read there shows which guards cover which table, and whether anything else would mix a table's
gradient with others.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxops._src.core.graph import Equation, from_jaxpr

# Puts tables, by their names, into a tree like the other parameters'.
Join = Callable[[Any, Mapping[Any, Any]], Any]
# The gradients that a value follows from, each with whether only by being finite or not.
Reads = frozenset[tuple[Hashable, bool]]


def _reads_of_results(jaxpr: Any, of_arguments: Sequence[Reads]) -> list[Reads]:
    def apply(equation: Equation, operands: list[Reads]) -> list[Reads]:
        if equation.name == "cond":
            branches = (_reads_of_results(b, operands[1:]) for b in equation.params["branches"])
            return [operands[0].union(*each) for each in zip(*branches, strict=True)]
        everything = frozenset().union(*operands)
        if equation.name == "is_finite":
            everything = frozenset((name, True) for name, _ in everything)
        return [everything] * len(equation.results)

    return from_jaxpr(jaxpr).interpret(of_arguments, apply, lambda _: frozenset())


def states_of(kind: Any, state: Any) -> list[Any]:
    """The parts of an optimizer's state that are of that class, at any depth."""
    found = [
        s for s in jax.tree.leaves(state, lambda s: isinstance(s, kind)) if isinstance(s, kind)
    ]
    return found + [inner for outer in found for inner in states_of(kind, tuple(outer))]


def _names(join: Join, others: Any, tables: Mapping[str, Any]) -> list[Any]:
    """For each leaf of the whole model: a table's name, or a number."""
    numbers = itertools.count()
    named = {name: name for name in tables}
    return jax.tree.leaves(join(jax.tree.map(lambda _: next(numbers), others), named))


def _taking_from(source: Any, like: Any) -> Any:
    """`like`, with each leaf that `source` has at the same path in its place."""
    leaves = dict(jax.tree.leaves_with_path(source))
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path, leaf), like)


@dataclasses.dataclass(frozen=True)
class Guards:
    # For each `apply_if_finite`, the tables that it covers.
    if_finite: list[set[str]]
    without_nans: set[str]  # the tables under `zero_nans`
    mixes_values: bool  # of a table's gradient and another, as a global norm does
    mixes_finiteness: bool  # other than by `apply_if_finite`
    takes_tables: bool  # False if it is bound to the others' structure, as by a tree of masks


def _trace(tx: Any, params: Any, names: Sequence[Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """The updates and the next state, with `Reads` for leaves."""

    def update(gradients: Any, params: Any) -> Any:
        return tx.update(gradients, tx.init(params), params, **options)

    jaxpr, results = jax.make_jaxpr(update, return_shape=True)(params, params)
    gradients = [frozenset({(name, False)}) for name in names]
    reads = _reads_of_results(jaxpr, gradients + [frozenset()] * len(gradients))
    return jax.tree.unflatten(jax.tree.structure(results), reads)


def find_guards(
    tx: Any, join: Join, others: Any, stand_ins: Mapping[str, Array], options: dict[str, Any]
) -> Guards:
    """`options` are the keywords of `tx.update`."""
    tables, numbers = set(stand_ins), range(len(jax.tree.leaves(others)))
    whole, names = join(others, stand_ins), _names(join, others, stand_ins)
    if len(names) == 1:  # It takes two gradients to see them mix.
        whole, names = jax.tree.map(lambda one: (one, one), whole), [*names, 0]
    try:
        (updates, state), takes_tables = _trace(tx, whole, names, options), True
    except (KeyError, TypeError, ValueError):
        # What covers all other parameters is then taken to be meant for the tables too.
        (updates, state), takes_tables = _trace(tx, others, numbers, options), False

    def covered(values: Any) -> set[str]:
        read = {name for reads in jax.tree.leaves(values) for name, _ in reads}
        return read & tables if takes_tables else tables if read >= set(numbers) else set()

    def mixes(by_finiteness: bool) -> bool:
        for reads in jax.tree.leaves((updates, state)):
            own = frozenset(read for read in reads if read[1] == by_finiteness)
            if len(own) > 1 and covered(own):
                return True
        return False

    if_finite = [covered(s.last_finite) for s in states_of(optax.ApplyIfFiniteState, state)]
    without_nans = covered(states_of(optax.ZeroNansState, state))
    return Guards(
        if_finite, without_nans, mixes(False), mixes(True) and not any(if_finite), takes_tables
    )


def guarded_update(
    tx: Any,
    guards: Guards,
    join: Join,
    gradients: Any,
    state: Any,
    params: Any,
    flaws: dict[str, Array],
    **options: Any,
) -> tuple[Any, Any, dict[str, Array]]:
    """`tx.update`, and whether it accepts each table's step.

    A table's flaw is its stand-in's gradient: zero, or the infinity or NaN that its own has. The
    stand-ins' state starts afresh, and is dropped afterwards.
    """
    whole = join(params, jax.tree.map(jnp.ones_like, flaws))
    updates, new = tx.update(
        join(gradients, flaws), _taking_from(state, tx.init(whole)), whole, **options
    )
    verdicts = [guard.last_finite for guard in states_of(optax.ApplyIfFiniteState, new)]

    by_name = dict(zip(_names(join, params, flaws), jax.tree.leaves(updates), strict=True))

    def accepts(name: str) -> Array:
        own = [v for v, tables in zip(verdicts, guards.if_finite, strict=True) if name in tables]
        # After too many errors in a row a guard gives up, so that the user sees them.
        gave_up = ~jnp.isfinite(by_name[name]).all()
        return jnp.array(own, bool).all() | gave_up

    return _taking_from(updates, params), _taking_from(new, state), {p: accepts(p) for p in flaws}
