"""For the rules whose replacement is plain JAX, with gathers and sums that the other rules take."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend import core

from jaxops._src.core import notes
from jaxops._src.programs.rule import Rewrite

Function = Callable[..., Array]


def rewritten(
    function: Callable[..., object], operands: Sequence[Array], rewrite: Rewrite
) -> Callable[..., list[Array]]:
    """`function`, for operands like these, after all rules. It gives a list of arrays."""
    with notes.paused():  # Its gathers and scatters are no sites of the user's.
        return core.jaxpr_as_fun(rewrite(jax.make_jaxpr(function)(*operands)))


def rows_at(table: Array, ids: Array, examples: int) -> Array:
    """[*examples, rows, *width] at [*examples, *entries], which are in range."""

    def read(table: Array, ids: Array) -> Array:
        return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return for_each_example(read, examples)(table, ids)


def for_each_example(function: Function, examples: int) -> Function:
    """Mapped over so many leading axes."""
    for _ in range(examples):
        function = jax.vmap(function)
    return function
