"""Row-sparse gradients from ordinary autodiff.

JAX's backward pass writes a lookup's gradient with one sum by ids, and then only adds and reshapes
it. So we trace that pass and run it again, holding those sums back. Any other operation on one gets
the dense array after all, so no part of a gradient can be lost.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives

from jaxops._src.core.primitive import vary_together
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.entries import Addressing, Operation
from jaxops._src.primitives.rows.map_and_dot import map_rows
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse.gradient import RowGradient, from_terms

_RESHAPES = (
    *(primitives.reshape_p, primitives.squeeze_p),
    *(primitives.broadcast_in_dim_p, primitives.reduce_sum_p),  # if they keep the size
)
_MOVES = ("reshard", "sharding_constraint", "psum_invariant")  # JAX does not export all of these


@dataclasses.dataclass(frozen=True)
class _Held:
    """An array that has the elements of a table's gradient, in their order, and is not computed."""

    table: tuple[int, int]
    terms: Callable[[], list[Term]]
    dense: Callable[[], Array]


def _dense(value: Any) -> Array:
    return value.dense() if isinstance(value, _Held) else value


def _terms(value: Any, table: tuple[int, int]) -> list[Term]:
    if isinstance(value, _Held) and value.table == table:
        return value.terms()
    return [terms.term_of_dense(jnp.reshape(_dense(value), table))]


def _bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    params = equation.primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*map(_dense, operands), **params)
    return results if equation.primitive.multiple_results else [results]


def _body(equation: Any) -> Any:
    """The jaxpr of a `jit` or a `checkpoint`."""
    is_call = equation.primitive in (primitives.jit_p, primitives.remat_p)
    return equation.params["jaxpr"] if is_call else None


class _Interpreter:
    def __init__(self, tables: Sequence[Any]) -> None:
        self.tables = {table.shape for table in tables}

    def written_table(self, equation: Any) -> tuple[int, int] | None:
        """The shape of the table whose gradient `equation` might be."""
        if equation.primitive is not map_rows.primitive:
            return None
        _, entries, _, fill = equation.params["tree"].unflatten(equation.invars)
        source, target = entries.source, entries.target
        *batch, rows, heads, width = equation.params["shape"]
        is_by_rows = target.has_ids and source.row_axes == target.row_axes == 1
        is_sum = equation.params["operation"] is Operation.SUM and not equation.params["strict"]
        is_plain = fill is None and target.divisors is None and target.winners is None
        is_table = math.prod(batch) * heads == 1 and (rows, width) in self.tables
        is_known = source.addressing is not Addressing.COUNTS
        return (
            (rows, width) if is_by_rows and is_sum and is_plain and is_table and is_known else None
        )

    def writes_a_table(self, jaxpr: Any) -> bool:
        return any(
            self.written_table(equation)
            or (_body(equation) and self.writes_a_table(_body(equation)))
            for equation in jaxpr.eqns
        )

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", [])
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*constants, *arguments], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self.apply(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        held = [operand for operand in operands if isinstance(operand, _Held)]
        primitive, body = equation.primitive, _body(equation)
        if body and (held or self.writes_a_table(body)):
            return self.run(body, _behind_barrier(equation, operands))

        def hold(table: tuple[int, int], parts: Callable[[], list[Term]]) -> list[_Held]:
            def on_its_mesh() -> list[Term]:
                with equation.ctx.manager:
                    return parts()

            return [
                _Held(table, on_its_mesh, functools.cache(lambda: _bind(equation, operands)[0]))
            ]

        if table := self.written_table(equation):
            x, entries, _, _ = equation.params["tree"].unflatten(map(_dense, operands))
            return hold(table, lambda: [terms.term_of_map(x, entries, table[0])])
        if held and (primitive is primitives.add_jaxvals_p or _is_reshape(equation)):
            own = held[0].table
            return hold(own, lambda: [term for one in operands for term in _terms(one, own)])
        if len(operands) == len(held) == 1 and primitive.name in _MOVES:
            return hold(
                held[0].table,
                lambda: [_moved(equation, t, held[0].table[0]) for t in held[0].terms()],
            )
        if _is_zeros(equation) and equation.outvars[0].aval.shape in self.tables:
            return hold(equation.outvars[0].aval.shape, list)  # as for a table that is not used
        return _bind(equation, operands)


def _moved(equation: Any, term: Term, rows: int) -> Term:
    """Where the gradient would be summed over devices, its terms are gathered instead."""
    if equation.primitive.name == "psum_invariant":
        own = vary_together(jax.tree.leaves(term := terms.listed(term, rows)))
        axes = equation.params["axes"]
        stacks = [lax.all_gather(one, axes, to="invarying") for one in own]
        return terms.unstacked(jax.tree.unflatten(jax.tree.structure(term), stacks))
    if equation.primitive.name == "reshard":
        whole = equation.outvars[0].aval.sharding.update(spec=jax.P())
        return jax.sharding.reshard(term, whole)
    return term


def _is_reshape(equation: Any) -> bool:
    if equation.primitive not in _RESHAPES:
        return False
    is_transposing = equation.primitive is primitives.reshape_p and equation.params["dimensions"]
    return not is_transposing and equation.invars[0].aval.size == equation.outvars[0].aval.size


def _is_zeros(equation: Any) -> bool:
    if equation.primitive is not primitives.broadcast_in_dim_p:
        return False
    (value,) = equation.invars
    return isinstance(value, core.Literal) and bool(jnp.ndim(value.val) == 0 and value.val == 0)


def _behind_barrier(equation: Any, operands: list[Any]) -> list[Any]:
    """What `checkpoint` does so that XLA cannot merge its work with the forward pass again."""
    if not equation.params.get("prevent_cse"):
        return operands
    arrays = {i: operand for i, operand in enumerate(operands) if isinstance(operand, Array)}
    arrays = lax.optimization_barrier(arrays)
    return [arrays.get(i, operand) for i, operand in enumerate(operands)]


def pull_back_rows(pull_back: Callable[[Any], tuple[Any, Any]], cotangent: Any) -> tuple[Any, Any]:
    """Calls a `pull_back` from `jax.vjp` of two pytrees, whose first gets `RowGradient`s."""
    jaxpr, shapes = jax.make_jaxpr(pull_back, return_shape=True)(cotangent)
    count = len(jax.tree.leaves(shapes[0]))
    tables = jaxpr.out_avals[:count]
    results = _Interpreter(tables).run(jaxpr, jax.tree.leaves(cotangent))
    sparse: list[RowGradient] = [
        from_terms(_terms(result, table.shape), table)
        for result, table in zip(results, tables, strict=False)
    ]
    dense = [jnp.asarray(_dense(result)) for result in results[count:]]
    return jax.tree.unflatten(jax.tree.structure(shapes), [*sparse, *dense])
