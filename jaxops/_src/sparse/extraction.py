"""Row-sparse gradients from ordinary autodiff.

JAX's backward pass writes a lookup's gradient with one sum by ids, and then only adds, scales and
reshapes it. So we trace that pass and run it again, holding those sums back. Any other operation on
one gets the dense array after all, so no part of a gradient can be lost.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import jaxprs, notes
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, bind, from_jaxpr, number_in
from jaxops._src.core.primitive import vary_together
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse import control_flow, held
from jaxops._src.sparse.gradient import RowGradient, from_terms
from jaxops._src.sparse.held import Carried, Dense, Held, Part, Table, dense, parts_of

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "transpose")
_MOVES = ("reshard", "sharding_constraint", "psum_invariant")
_ENTERED = jaxprs.CALLS | {"scan", "cond"}


class _Interpreter:
    def __init__(self, tables: Sequence[Any]) -> None:
        self.tables = {table.shape for table in tables}

    def writes_a_table(self, equation: Any) -> bool:
        bodies = jaxprs.bodies_of(equation) if jaxprs.kind_of(equation) in _ENTERED else []
        inner = (nested for body in bodies for nested in body.eqns)
        return held.written_table(equation) in self.tables or any(map(self.writes_a_table, inner))

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        return from_jaxpr(jaxpr, lambda _: False).run(arguments, self.apply)

    def apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        first = next((operand for operand in operands if isinstance(operand, Held)), None)
        plain = functools.cache(lambda: bind(equation, [*map(dense, operands)]))
        with equation.traced.ctx.manager:
            if equation.name in jaxprs.CALLS and (first or self.writes_a_table(equation.traced)):
                # This keeps XLA from merging a checkpoint's work with the forward pass again.
                # Under `jax_remat3` that barrier is an equation of its own.
                if equation.params.get("prevent_cse"):
                    operands = _behind_barrier(operands)
                return self.run(jaxprs.body_of(equation.traced), operands)
            if equation.name == "optimization_barrier" and first:
                return _behind_barrier(operands)
            if equation.name == "scan" and self.writes_a_table(equation.traced):
                return control_flow.through_scan(equation, operands, self.run, self.tables)
            if equation.name == "cond" and self.writes_a_table(equation.traced):
                return control_flow.through_cond(equation, operands, self.run)
            table, parts = self._parts(equation, operands, first)
        return plain() if parts is None else [Held(table, tuple(parts), lambda: plain()[0])]

    def _parts(
        self, equation: Equation, operands: list[Any], first: Held | None
    ) -> tuple[Any, Any]:
        """The table and the parts of the equation's result, or None if it is not held."""
        if (table := held.written_table(equation.traced)) and table in self.tables:
            return table, held.written_parts(equation, operands, table)
        if first is None:  # As for a table that is not used.
            is_zeros = (
                equation.name in ("broadcast_in_dim", "pvary")
                and number_in(equation.results[0]) == 0
            )
            shape = equation.results[0].aval.shape if is_zeros else None
            return shape, () if shape in self.tables else None
        if equation.name in ("add_any", "add") or _is_reshape(equation):
            if any(value.aval.size != equation.results[0].aval.size for value in equation.operands):
                return None, None
            pairs = zip(operands, equation.operands, strict=True)
            each = (parts_of(operand, first.table, value.producer) for operand, value in pairs)
            return first.table, [part for parts in each for part in parts]
        change = _change_of_terms(equation, operands, first.table)
        if change is None or any(isinstance(part, Carried) for part in first.parts):
            return None, None
        if equation.name not in _MOVES and any(isinstance(part, Dense) for part in first.parts):
            return None, None
        return first.table, [change(held.as_term(part)) for part in first.parts]


def _change_of_terms(
    equation: Equation, operands: list[Any], table: Table
) -> Callable[[Term], Term] | None:
    if equation.name in _MOVES:
        return lambda term: _moved(equation, term, table[0])
    dtype: Any = equation.results[0].aval.dtype if equation.results else None
    if equation.name == "convert_element_type" and jnp.issubdtype(dtype, jnp.floating):
        return lambda term: _converted(term, dtype)
    factors = [operand for operand in operands if not isinstance(operand, Held)]
    is_scaled = equation.name == "mul" or (equation.name == "div" and isinstance(operands[0], Held))
    if is_scaled and len(factors) == 1 and jnp.ndim(factors[0]) == 0:
        scale = jnp.asarray(factors[0], accumulation_dtype(dtype))
        scale = 1 / scale if equation.name == "div" else scale
        return lambda term: term._replace(scale=scale if term.scale is None else term.scale * scale)
    return None


def _converted(term: Term, dtype: Any) -> Term:
    def wide(array: Array | None) -> Array | None:
        return None if array is None else array.astype(accumulation_dtype(dtype))

    numbers: Any = {name: wide(getattr(term, name)) for name in ("weights", "divisors", "scale")}
    return term._replace(values=term.values.astype(dtype), **numbers)


def _moved(equation: Equation, term: Term, rows: int) -> Term:
    """Where the gradient would be summed over devices, its terms are gathered instead."""
    if equation.name == "psum_invariant":
        term = terms.listed(term, rows)
        arrays = vary_together(jax.tree.leaves(term))
        axes = equation.params["axes"]
        stacks = [lax.all_gather(array, axes, to="invarying") for array in arrays]
        return terms.unstacked(jax.tree.unflatten(jax.tree.structure(term), stacks))
    if equation.name == "reshard":
        whole = equation.results[0].aval.sharding.update(spec=jax.P())
        return jax.sharding.reshard(term, whole)
    return term


def _is_reshape(equation: Equation) -> bool:
    """Whether it keeps the elements and their order."""
    old = equation.operands[0].aval
    if equation.name not in _RESHAPES or old.size != equation.results[0].aval.size:
        return False
    order = (
        equation.params.get("permutation") or equation.params.get("dimensions")
        if equation.name in ("reshape", "transpose")
        else ()
    )
    return (moved := [axis for axis in order or () if old.shape[axis] != 1]) == sorted(moved)


def _behind_barrier(operands: list[Array | Held]) -> list[Array | Held]:
    """Held gradients go around it, and so stay sparse."""
    arrays = {i: operand for i, operand in enumerate(operands) if isinstance(operand, Array)}
    arrays = lax.optimization_barrier(arrays)
    return [arrays.get(i, operand) for i, operand in enumerate(operands)]


def _note_dense(name: str, table: Any, cause: Equation | None) -> None:
    reason = "it is used other than by looking up whole rows"
    if cause is not None:
        reason += f": a part of it comes from the operation {cause.name}"
    notes.add(f"gradient of {name}", [table], notes.DENSE, reason, cause.traced if cause else None)


def pull_back_rows(
    pull_back: Callable[[Any], tuple[Any, Any]], cotangent: Any, names: Sequence[str] = ("table",)
) -> tuple[Any, Any]:
    """Calls a `pull_back` from `jax.vjp` of two pytrees, whose first gets `RowGradient`s."""
    jaxpr, shapes = jax.make_jaxpr(pull_back, return_shape=True)(cotangent)
    graph = from_jaxpr(jaxpr, lambda _: False)
    tables = jaxpr.out_avals[: len(names)]
    results = graph.run(jax.tree.leaves(cotangent), _Interpreter(tables).apply)
    sparse: list[RowGradient] = []
    for name, table, result, value in zip(names, tables, results, graph.results, strict=False):
        parts: Sequence[Part] = parts_of(result, table.shape, value.producer)
        for part in parts:
            if isinstance(part, Dense):
                _note_dense(name, table, part.cause)
        sparse.append(from_terms(map(held.as_term, parts), table))
    rest = [jnp.asarray(dense(result)) for result in results[len(names) :]]
    return jax.tree.unflatten(jax.tree.structure(shapes), [*sparse, *rest])
