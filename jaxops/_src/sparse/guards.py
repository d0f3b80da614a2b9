"""What an Optax optimizer would have done to the sparse tables, which it does not see.

It is traced on the whole model. Its `apply_if_finite` and `zero_nans` are then extended to the
tables, and whatever else would decide whether or how far they move is refused.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, ShapeDtypeStruct

from jaxops._src.sparse.probe import Probe, abstract, probe
from jaxops._src.sparse.reads import Reads, union
from jaxops._src.sparse.trees import PyTree

# Puts tables, by their names, into a tree like the other parameters'.
Join = Callable[[PyTree, Mapping[str, PyTree]], PyTree]
State = TypeVar("State", bound=tuple[PyTree, ...])

_USE_LAZY = (
    "Use jaxops.sparse.lazy, or in NNX no `sparse=`, under which tx updates the tables too. Or "
    "keep that part of tx from the tables with optax.masked."
)


@dataclasses.dataclass(frozen=True)
class Guards:
    if_finite: list[frozenset[str]]  # for each `apply_if_finite`, the tables that it covers
    without_nans: frozenset[str]  # the tables under `zero_nans`


def states_of(kind: type[State], state: PyTree) -> list[State]:
    """The parts of an optimizer's state that are of that class, at any depth."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kind))
    found = [node for node in nodes if isinstance(node, kind)]
    return found + [inner for outer in found for inner in states_of(kind, tuple(outer))]


def leaf_names(join: Join, others: PyTree, tables: Mapping[str, object]) -> list[Hashable]:
    """For each leaf of the whole model: a table's name, or a number."""
    numbers = itertools.count()
    named = {name: name for name in tables}
    return jax.tree.leaves(join(jax.tree.map(lambda _: next(numbers), others), named))


def stand_in_dtype(others: PyTree) -> np.dtype:
    """For a table that `tx` is shown. `inject_hyperparams` takes its dtype from the parameters, and
    must come to the same one as without the tables."""
    leaves = jax.tree.leaves(others)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*leaves) if leaves else np.dtype(np.float32)


def _check(op: str, update: Probe, name: Hashable, max_grad_norm: float | None) -> None:
    """Of one table, or of a parameter that stands for all tables."""
    reads = update.reads_of_update(name)
    what = f"the table {name}" if isinstance(name, str) else "the sparse tables"
    if reads.mixes and max_grad_norm is None:
        raise ValueError(_mixing(op))
    # Prodigy and its kind, which take the loss, are declared to be for the others alone.
    is_for_others = reads.mixes and max_grad_norm == np.inf
    if reads.options and not is_for_others:
        raise ValueError(
            f"{op}: tx would scale or skip the steps of {what} by its keywords, as "
            f"reduce_on_plateau does, but the tables have their own optimizer. {_USE_LAZY}"
        )
    if update.is_skipped_at_times(name):
        raise ValueError(
            f"{op}: tx would skip some steps of {what}, as conditionally_mask does, but the tables "
            f"have their own optimizer. {_USE_LAZY}"
        )


def _mixing(op: str) -> str:
    return (
        f"{op}: tx mixes the gradients of several parameters, as clip_by_global_norm does, and "
        "would leave out the sparse tables. To clip them all, pass max_grad_norm, or use "
        "jaxops.sparse.lazy. If tx is meant for the others alone, pass max_grad_norm=math.inf."
    )


def find_guards(
    op: str,
    tx: optax.GradientTransformation,
    join: Join,
    others: PyTree,
    tables: Mapping[str, Array],
    options: Mapping[str, object],
    max_grad_norm: float | None,
) -> Guards:
    """Raises for what cannot reach the tables. `options` are the keywords of `tx.update`."""
    dtype = stand_in_dtype(others)
    others = abstract(others)
    stand_ins = {name: ShapeDtypeStruct(table.shape, dtype) for name, table in tables.items()}
    whole = join(others, stand_ins)
    try:
        jax.eval_shape(tx.init, whole)
    except (KeyError, TypeError, ValueError) as error:
        _check_without_tables(op, tx, others, options, max_grad_norm, error)
        return Guards([], frozenset())

    names = leaf_names(join, others, tables)
    update = probe(tx, whole, names, options)
    for name in tables:
        if update.is_frozen(name):
            raise ValueError(
                f"{op}: tx freezes the table {name}, which its own optimizer would go on training. "
                "To freeze it, use jaxops.sparse.lazy, or in NNX no `sparse=`. To train it, keep "
                "that part of tx from the tables with optax.masked."
            )
        _check(op, update, name, max_grad_norm)

    def covered(reads: Reads) -> frozenset[str]:
        return frozenset(name for name in tables if name in reads.values | reads.finiteness)

    guards = states_of(optax.ApplyIfFiniteState, update.next_state)
    if_finite = [covered(update.reads(guard.last_finite)) for guard in guards]
    for reads in map(update.reads_of_update, names):
        if reads.mixes and covered(reads) and max_grad_norm is None:
            raise ValueError(_mixing(op))
        if len(reads.finiteness) > 1 and reads.finiteness & tables.keys() and not any(if_finite):
            raise ValueError(
                f"{op}: tx checks that gradients are finite, and would leave out the sparse "
                "tables. Use optax.apply_if_finite, which guards them too, or jaxops.sparse.lazy."
            )
    without_nans = covered(update.reads(states_of(optax.ZeroNansState, update.next_state)))
    return Guards(if_finite, without_nans)


def _check_without_tables(
    op: str,
    tx: optax.GradientTransformation,
    others: PyTree,
    options: Mapping[str, object],
    max_grad_norm: float | None,
    cause: Exception,
) -> None:
    """For a `tx` that cannot start on a tree with the tables, as one with a tree of masks cannot.

    Nothing shows which of its parts are meant for the tables, so any that could be is refused.
    """
    names: list[Hashable] = list(range(len(jax.tree.leaves(others))))
    update = probe(tx, others, names, options)
    reads = union(map(update.reads_of_update, names))
    if len(reads.finiteness) > 1 or states_of(optax.ZeroNansState, update.next_state):
        raise ValueError(
            f"{op}: for its guards to cover the sparse tables, tx must accept a tree that has "
            "them. Give its masks and labels as functions of the parameters, or use "
            f"jaxops.sparse.lazy. On such a tree, tx.init raised: {cause}"
        ) from cause
    for name in names:
        _check(op, update, name, max_grad_norm)
