"""Extends an Optax optimizer's guards to the sparse tables, which it does not otherwise see.

The optimizer is traced on the whole model, with a tiny stand-in for each table. What its results
read there shows which guards cover which table, and whether anything else would mix a table's
gradient with others.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.extend import core
from jax.extend.core import primitives

Path = tuple[Any, ...]
# The gradients that a value follows from, each with whether only by being finite or not.
Reads = frozenset[tuple[Path, bool]]


def _reads_of_results(jaxpr: Any, of_arguments: Sequence[Reads]) -> list[Reads]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, of_arguments, strict=True))

    def reads(atom: Any) -> Reads:
        return frozenset() if isinstance(atom, core.Literal) else known.get(atom, frozenset())

    for equation in jaxpr.eqns:
        operands = [*map(reads, equation.invars)]
        if equation.primitive is primitives.jit_p:
            results = _reads_of_results(equation.params["jaxpr"], operands)
        elif equation.primitive is primitives.cond_p:
            branches = (_reads_of_results(b, operands[1:]) for b in equation.params["branches"])
            results = [operands[0].union(*each) for each in zip(*branches, strict=True)]
        else:
            everything = frozenset().union(*operands)
            if equation.primitive is primitives.is_finite_p:
                everything = frozenset((path, True) for path, _ in everything)
            results = [everything] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(reads, jaxpr.outvars)]


def states_of(kind: Any, state: Any) -> list[Any]:
    """The parts of an optimizer's state that are of that class, at any depth."""
    found = [
        s for s in jax.tree.leaves(state, lambda s: isinstance(s, kind)) if isinstance(s, kind)
    ]
    return found + [inner for outer in found for inner in states_of(kind, tuple(outer))]


def with_stand_ins(dense: Any, stand_ins: dict[Path, Array]) -> Any:
    return nnx.merge_state(dense, nnx.from_flat_state(stand_ins))


def _taking_from(source: Any, like: Any) -> Any:
    """`like`, with each leaf that `source` has at the same path in its place."""
    leaves = dict(jax.tree.leaves_with_path(source))
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path, leaf), like)


@dataclasses.dataclass(frozen=True)
class Guards:
    # For each `apply_if_finite`, the tables that it covers.
    if_finite: list[set[Path]]
    without_nans: set[Path]  # the tables under `zero_nans`
    mixes_values: bool  # of a table's gradient and another, as a global norm does
    mixes_finiteness: bool  # other than by `apply_if_finite`
    takes_tables: bool  # False if it is bound to the others' structure, as by a tree of masks


def _trace(tx: Any, params: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The updates and the next state, with `Reads` for leaves."""

    def update(gradients: Any, params: Any) -> Any:
        return tx.update(gradients, tx.init(params), params, **options)

    jaxpr, results = jax.make_jaxpr(update, return_shape=True)(params, params)
    gradients = [frozenset({(path, False)}) for path, _ in nnx.to_flat_state(params)]
    reads = _reads_of_results(jaxpr, gradients + [frozenset()] * len(gradients))
    return jax.tree.unflatten(jax.tree.structure(results), reads)


def find_guards(
    tx: Any, dense: Any, stand_ins: dict[Path, Array], options: dict[str, Any]
) -> Guards:
    """`options` are the keywords of `tx.update`."""
    tables, whole = set(stand_ins), with_stand_ins(dense, stand_ins)
    if len(jax.tree.leaves(whole)) == 1:  # It takes two gradients to see them mix.
        whole = with_stand_ins(whole, {("another table",): next(iter(stand_ins.values()))})
    try:
        (updates, state), takes_tables = _trace(tx, whole, options), True
    except (KeyError, TypeError, ValueError):
        # What covers all other parameters is then taken to be meant for the tables too.
        (updates, state), takes_tables = _trace(tx, dense, options), False
    others = {path for path, _ in nnx.to_flat_state(dense)}

    def covered(values: Any) -> set[Path]:
        paths = {path for reads in jax.tree.leaves(values) for path, _ in reads}
        return paths & tables if takes_tables else tables if paths >= others else set()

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
    gradients: Any,
    state: Any,
    params: Any,
    flaws: dict[Path, Array],
    **options: Any,
) -> tuple[Any, Any, dict[Path, Array]]:
    """`tx.update`, and whether it accepts each table's step.

    A table's flaw is its stand-in's gradient: zero, or the infinity or NaN that its own has. The
    stand-ins' state starts afresh, and is dropped afterwards.
    """
    whole = with_stand_ins(params, jax.tree.map(jnp.ones_like, flaws))
    updates, new = tx.update(
        with_stand_ins(gradients, flaws), _taking_from(state, tx.init(whole)), whole, **options
    )
    verdicts = [guard.last_finite for guard in states_of(optax.ApplyIfFiniteState, new)]

    def accepts(path: Path) -> Array:
        own = [v for v, tables in zip(verdicts, guards.if_finite, strict=True) if path in tables]
        # After too many errors in a row a guard gives up, so that the user sees them.
        gave_up = ~jnp.isfinite(dict(nnx.to_flat_state(updates))[path]).all()
        return jnp.array(own, bool).all() | gave_up

    return _taking_from(updates, params), _taking_from(new, state), {p: accepts(p) for p in flaws}
