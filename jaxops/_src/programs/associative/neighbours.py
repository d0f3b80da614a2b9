"""The work around a scan that treats each step apart, and so can run a chunk of steps at a time.

XLA fuses such work into an associative scan's first and last level. A kernel needs its terms and
its states in memory, so those of a selective scan must be built and contracted chunk by chunk.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.codegen.table import ELEMENTWISE
from jaxops._src.core.graph import Equation, Graph, Value, bind
from jaxops._src.programs.placement import why_pinned

_ELEMENTWISE = ELEMENTWISE - {"bitcast_convert_type"} | {"complex", "real", "imag", "conj", "pvary"}
_CONTRACTIONS = ("dot_general", "reduce_sum")
_LEAST_CONTRACTION = 4
_DEEPEST = 32


class Use(NamedTuple):
    value: Value
    time_axis: int | None  # None if all steps read the whole value


def _operand_uses(equation: Equation, axis: int) -> list[Use] | None:
    """For a result with its steps along `axis`. None unless the equation keeps steps apart."""
    name, params = equation.name, equation.params
    first = equation.operands[0] if equation.operands else None
    axes: list[int | None]
    if first is None or why_pinned(equation):
        return None
    if name in _ELEMENTWISE:
        axes = [axis if operand.aval.ndim else None for operand in equation.operands]
    elif name == "broadcast_in_dim":
        places = list(params["broadcast_dimensions"])
        axes = [places.index(axis) if axis in places else None]
    elif name == "transpose":
        axes = [params["permutation"][axis]]
    elif name in ("reduce_sum", "squeeze"):
        gone = params["axes" if name == "reduce_sum" else "dimensions"]
        axes = [[kept for kept in range(first.aval.ndim) if kept not in gone][axis]]
    elif name == "dot_general":
        axes = list(_product_axes(equation)[axis])
    else:
        return None
    pairs = zip(equation.operands, axes, strict=True)
    return [Use(value, None if i is None or value.aval.shape[i] == 1 else i) for value, i in pairs]


def _product_axes(product: Equation) -> list[tuple[int | None, int | None]]:
    """For each axis of the result, those of the operands that it comes from."""
    contracted, batched = product.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(operand.aval.ndim) if axis not in (*summed, *shared)]
        for operand, summed, shared in zip(product.operands, contracted, batched, strict=True)
    )
    both = zip(*batched, strict=True)
    return [*both, *((axis, None) for axis in left), *((None, axis) for axis in right)]


def contraction_of(states: Use, graph: Graph) -> list[Use]:
    """The values from `states` to a far smaller one, if each has one user. Else just `states`."""
    chain = [states]
    while len(chain) <= _DEEPEST:
        last = chain[-1]
        users = graph.users[last.value]
        if len(users) != 1 or len(users[0].results) != 1 or last.value in graph.results:
            break
        (user,), (result,) = users, users[0].results
        axes = [i for i in range(result.aval.ndim) if last in (_operand_uses(user, i) or ())]
        if not axes:
            break
        chain.append(Use(result, axes[0]))
        if user.name in _CONTRACTIONS:
            is_small = result.aval.size * _LEAST_CONTRACTION <= states.value.aval.size
            return chain if is_small else [states]
    return [states]


@dataclasses.dataclass(frozen=True, eq=False)
class Neighbours:
    """Computes `terms` from the leaves, and the chain's end from those and from the states."""

    terms: Sequence[Use]
    chain: Sequence[Use]
    leaves: Sequence[Use]
    operands: Mapping[Use, Sequence[Use]]  # of all that it computes

    def evaluate(self, use: Use, known: dict[Use, Array], steps: int) -> Array:
        """For a chunk of `steps`. `known` has the leaves' chunks, and gains what is computed."""
        if use not in known:
            arrays = [self.evaluate(operand, known, steps) for operand in self.operands[use]]
            assert use.value.producer is not None
            (known[use],) = bind(_for_chunk(use.value.producer, use, steps), arrays)
        return known[use]

    def scan(
        self,
        step: Callable[
            [list[Array], dict[Use, Array], list[Array]], tuple[list[Array], list[Array]]
        ],
        first: list[Array],
        leaves: Sequence[Array],
        others: Sequence[Array],
        *,
        steps: int,
        reverse: bool,
    ) -> tuple[list[Array], list[Array]]:
        """`step` takes the carries, one step of the leaves, and a row of each of `others`."""
        given = dict(zip(self.leaves, leaves, strict=True))
        axes = {use: use.time_axis for use in given if use.time_axis is not None}
        stacks = [jnp.moveaxis(given[use], axis, 0) for use, axis in axes.items()]

        def body(carries: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            chunks = [
                lax.expand_dims(row, [i]) for row, i in zip(rows, axes.values(), strict=False)
            ]
            return step(carries, given | dict(zip(axes, chunks, strict=True)), rows[len(axes) :])

        return lax.scan(body, first, [*stacks, *others], length=steps, reverse=reverse)


def read_neighbours(terms: Sequence[Use], chain: Sequence[Use], size: int) -> Neighbours:
    """It takes in what builds an array of `size` elements, which is that of all steps' states."""
    operands = dict[Use, Sequence[Use]]()
    leaves = dict[Use, None]()

    def visit(use: Use, depth: int) -> None:
        if use in chain[:1] or use in operands or use in leaves:
            return
        value, axis = use
        producer = value.producer
        is_large = value.aval.size >= size and depth < _DEEPEST
        is_fused = is_large and producer is not None and producer.name not in _CONTRACTIONS
        found = None
        if producer and axis is not None and (is_fused or use in chain):
            found = _operand_uses(producer, axis)
        if found is None:
            leaves[use] = None
            return
        operands[use] = found
        for operand in found:
            visit(operand, depth + 1)

    for use in (*terms, *chain[-1:]):
        visit(use, 0)
    return Neighbours(terms, chain, list(leaves), operands)


def _for_chunk(equation: Equation, result: Use, steps: int) -> Equation:
    if equation.name != "broadcast_in_dim":
        return equation
    sizes = enumerate(equation.params["shape"])
    shape = tuple(steps if axis == result.time_axis else size for axis, size in sizes)
    return Equation(equation.traced.replace(params={**equation.params, "shape": shape}), [], [])
