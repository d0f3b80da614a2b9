"""Takes held gradients out of a `scan` or a `cond`, as the terms that its bodies make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, bind
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse.held import Carried, Held, Table, dense, parts_of

Run = Callable[[Any, Sequence[Any]], list[Any]]


class _NeededError(Exception):
    """A loop's body reads the sum that it carries, or adds more than lookups to it."""

    def __init__(self, carried: Carried) -> None:
        self.carried = carried


def _refuse(carried: Carried) -> Any:
    raise _NeededError(carried)


def _listed(parts: Sequence[Any], table: Table) -> list[Term]:
    return [terms.listed(part, table[0]) for part in parts if isinstance(part, Term)]


def _plain_results(
    equation: Equation, operands: Sequence[Any]
) -> Callable[[int], Callable[[], Any]]:
    results = functools.cache(lambda: bind(equation, [*map(dense, operands)]))
    return lambda place: lambda: results()[place]


def through_scan(
    equation: Equation, operands: list[Any], run: Run, tables: set[Table]
) -> list[Any]:
    """A carry that only adds up lookups' gradients becomes a stack of their terms."""
    first, count = jaxprs.scan_counts(equation.traced)
    params = equation.params
    constants, initial = operands[:first], operands[first : first + count]
    held = {i: Carried(i) for i in range(count) if equation.results[i].aval.shape in tables}

    def body(constants: list[Any], carry: dict[int, Any], slices: list[Any]) -> Any:
        given = [
            Held(equation.results[i].aval.shape, (held[i],), functools.partial(_refuse, held[i]))
            if i in held
            else carry[i]
            for i in range(count)
        ]
        results, stacks = run(params["jaxpr"], [*constants, *given, *slices]), {}
        for i, carried in held.items():
            parts = parts_of(results[i], table := equation.results[i].aval.shape, None)
            others = [part for part in parts if not isinstance(part, Term)]
            if len(others) != 1 or others[0] is not carried:
                raise _NeededError(carried)
            stacks[i] = _listed(parts, table)
        return {i: dense(results[i]) for i in carry}, ([*map(dense, results[count:])], stacks)

    plain = _plain_results(equation, operands)
    while held:
        try:
            carry, (ys, stacks) = lax.scan(
                functools.partial(body, [*map(dense, constants)]),
                {i: dense(initial[i]) for i in range(count) if i not in held},
                [*map(dense, operands[first + count :])],
                **{name: params[name] for name in ("length", "reverse", "unroll")},
            )
        except _NeededError as error:
            if held.get(error.carried.place) is not error.carried:
                raise  # It is an outer loop's.
            del held[error.carried.place]
            continue
        for i in held:
            earlier = parts_of(
                initial[i],
                table := equation.results[i].aval.shape,
                equation.operands[first + i].producer,
            )
            carry[i] = Held(table, (*earlier, *map(terms.unstacked, stacks[i])), plain(i))
        return [*(carry[i] for i in range(count)), *ys]
    return [plain(i)() for i in range(len(equation.results))]


def _absent(like: Term) -> Term:
    zeros = jax.tree.map(lambda own: jnp.zeros(own.shape, own.dtype), like)
    zeros = zeros._replace(ids=zeros.ids - 1)
    return jax.tree.map(
        lambda array, own: lax.pcast(array, tuple(own.mat.varying), to="varying"), zeros, like
    )


def through_cond(equation: Equation, operands: list[Any], run: Run) -> list[Any]:
    """Every branch gives the terms of all, with those of the others absent."""
    (index, *arrays), branches = map(dense, operands), equation.params["branches"]
    shapes = [value.aval.shape for value in equation.results]
    found: list[dict[int, list[Term]]] = []

    def terms_of(results: list[Any]) -> dict[int, list[Term]]:
        return {
            i: _listed(own.parts, own.table)
            for i, own in enumerate(results)
            if isinstance(own, Held)
            and own.table == shapes[i]
            and all(isinstance(p, Term) for p in own.parts)
        }

    for branch in branches:
        jax.eval_shape(
            lambda b=branch: found.append(jax.tree.map(jax.typeof, terms_of(run(b, arrays))))
        )
    held, plain = set.intersection(*map(set, found)), _plain_results(equation, operands)
    if not held or equation.params.get("branches_platforms"):
        return [plain(i)() for i in range(len(shapes))]

    def taken(which: int) -> list[Any]:
        own = terms_of(results := run(branches[which], arrays))

        def all_terms(i: int) -> list[Term]:
            each = (
                own[i] if b == which else map(_absent, other[i]) for b, other in enumerate(found)
            )
            return [term for some in each for term in some]

        return [all_terms(i) if i in held else dense(result) for i, result in enumerate(results)]

    results = lax.switch(index, [functools.partial(taken, which) for which in range(len(branches))])
    return [
        Held(shapes[i], tuple(own), plain(i)) if i in held else own for i, own in enumerate(results)
    ]
