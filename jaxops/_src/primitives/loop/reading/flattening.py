"""Inlines a step's calls, branches and expansions, so that only loops still nest."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr
from jaxops._src.core.jaxprs import AnyJaxpr
from jaxops._src.primitives.loop.reading.expansions import EXPANSIONS
from jaxops._src.primitives.loop.reading.maps import is_elementwise_map, run_side_by_side
from jaxops._src.primitives.loop.refusal import NoKernelError

# An inner scan of up to so many steps is written out, which makes its indices constants.
_MOST_UNROLLED = 4
# Reading stops here, so that a large step is left quickly.
MOST_EQUATIONS = 6000
_IDENTITIES = {
    *("copy", "stop_gradient", "name", "pvary", "random_clone", "stage"),
    *("optimization_barrier", "sharding_constraint", "layout_constraint"),
}
# Diffrax's loops are made of these. Equinox lowers each as its implementation, which is plain JAX.
_OF_EQUINOX = {
    *("unvmap_any", "unvmap_all", "unvmap_max", "select_if_vmap", "maybe_set", "vprim"),
    *("nonbatchable", "nondifferentiable_backward"),
}
# They say where an array lies, which is nothing to a kernel.
PLACEMENTS = frozenset({"sharding", "out_sharding"})


class Link(NamedTuple):
    """A loop hands `source` on as `target`. A stack's own axis of time comes first."""

    source: Value
    target: Value


@dataclasses.dataclass(eq=False, slots=True)
class Repeat(Equation):
    """A loop. Its operands are the first carries, the stacks, and what else its body reads.

    Its body takes the carries and a slice of each stack, and gives the next carries and a slice of
    each output. Without a count of steps, it runs while its first carry has a true element.
    """

    body: Graph
    carry_count: int
    steps: int | None
    is_reversed: bool

    @property
    def carries(self) -> list[Value]:
        return self.body.arguments[: self.carry_count]

    @property
    def links(self) -> Iterator[Link]:
        count = self.carry_count
        yield from map(Link, self.operands, self.body.arguments)
        yield from map(Link, self.body.results, self.carries)
        yield from map(Link, self.carries, self.results)
        yield from map(Link, self.body.results[count:], self.results[count:])


def read_from_outside(graph: Graph) -> list[Value]:
    defined = {*graph.arguments, *(value for one in graph.equations for value in one.results)}
    read = [value for equation in graph.equations for value in equation.operands]
    return [value for value in dict.fromkeys(read + graph.results) if value not in defined]


def is_inlined(equation: jaxprs.JaxprEqn) -> bool:
    """No derivative is left to take, so a custom call is its body."""
    return jaxprs.kind_of(equation) in jaxprs.CALLS | jaxprs.CUSTOM_CALLS


def like(values: Sequence[Value]) -> list[Value]:
    return [Value(value.aval) for value in values]


def _integer(number: int) -> Value:
    return Value(ShapedArray((), np.dtype(np.int32)), np.int32(number))


@dataclasses.dataclass
class _Count:
    equations: int = 0


@dataclasses.dataclass
class Flattener:
    """Collects the equations of one body."""

    # All branches of a `cond` run. This is false in those whose results are dropped.
    is_chosen: Value | None = None
    equations: list[Equation] = dataclasses.field(default_factory=list)
    count: _Count = dataclasses.field(default_factory=_Count)

    def add_graph(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        return graph.pruned().interpret(operands, self._add, lambda value: value)

    def add_jaxpr(self, jaxpr: AnyJaxpr, operands: Sequence[Value]) -> list[Value]:
        return self.add_graph(from_jaxpr(jaxpr, is_inlined), operands)

    def add_call(self, function: Callable[..., object], *operands: Value) -> list[Value]:
        types = [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in operands]
        return self.add_jaxpr(jax.make_jaxpr(function)(*types), operands)

    def inner(self) -> "Flattener":
        return Flattener(self.is_chosen, count=self.count)

    def add_repeat(
        self,
        loop: Equation,
        body: Graph,
        first: Sequence[Value],
        *,
        stacks: Sequence[Value] = (),
        outputs: Sequence[Value] = (),
        steps: int | None = None,
        is_reversed: bool = False,
    ) -> list[Value]:
        """`outputs` has the types of the stacked results."""
        body = body.pruned()
        rows = dict(zip(body.arguments[len(first) :], stacks, strict=True))
        read = {row: stack for row, stack in rows.items() if body.users[row] or row in body.results}
        body = Graph([*body.arguments[: len(first)], *read], body.equations, body.results)
        operands = [*first, *read.values(), *read_from_outside(body)]
        results = like([*first, *outputs])
        repeat = Repeat(loop.traced, operands, results, body, len(first), steps, is_reversed)
        self.equations.append(repeat)
        return results

    def add_while(
        self, loop: Equation, condition: Graph, step: Graph, first: Sequence[Value]
    ) -> list[Value]:
        """Both graphs take the carries alone. Under `vmap`, the condition has a flag for each."""

        def flags(flattener: Flattener, carries: Sequence[Value]) -> list[Value]:
            going = flattener.add_graph(condition, carries)
            if self.is_chosen is None:
                return going
            return flattener.add_call(jnp.logical_and, *going, self.is_chosen)

        first = [*flags(self, first), *first]
        going, *carries = like(first)
        body = self.inner()
        following = body.add_graph(step, carries)
        if going.aval.ndim:
            following = [
                body.add_call(_where_going, going, *pair)[0]
                for pair in zip(following, carries, strict=True)
            ]
        graph = Graph([going, *carries], body.equations, [*flags(body, following), *following])
        return self.add_repeat(loop, graph, first)[1:]

    def _add(self, equation: Equation, operands: list[Value]) -> Sequence[Value]:
        self.count.equations += 1
        if self.count.equations > MOST_EQUATIONS:
            raise NoKernelError(f"its step has over {MOST_EQUATIONS:,} operations")
        if getattr(equation.traced.ctx, "compute_type", None) not in (None, "device"):
            raise NoKernelError("a part of its step is placed by compute_on", equation)
        match equation.name:
            case name if name in _IDENTITIES:
                return operands
            case name if name in EXPANSIONS:
                return self._expand(equation, operands)
            case "cond":
                return self._add_branches(equation, operands)
            case "while":
                return self.add_while(equation, *graphs_of_while(equation, operands))
            case "scan" if is_elementwise_map(equation):
                return self.add_call(functools.partial(run_side_by_side, equation), *operands)
            case "scan":
                return self._add_scan(equation, operands)
            case "custom_linear_solve":
                return self._add_solve(equation, operands)
            case name if name in _OF_EQUINOX:
                implementation = functools.partial(
                    equation.traced.primitive.impl, **equation.params
                )
                return self.add_call(implementation, *operands)
            case _ if jaxprs.is_high(equation.traced):  # as `searchsorted` is from jax 0.12 on
                for value in (*operands, *equation.results):
                    check_dtype(value, equation)
                definition = functools.partial(
                    equation.traced.primitive.to_lojax, **equation.params
                )
                return self.add_call(definition, *operands)
            # With these, an empty array loses all its readers.
            case "dot_general" | "reduce_sum" if operands[0].aval.size == 0:
                aval = equation.results[0].aval
                return self.add_call(lambda: jnp.zeros(aval.shape, aval.dtype))
            case "concatenate":
                operands = [operand for operand in operands if operand.aval.size] or operands
            case "pad" if operands[0].aval.size == 0:
                shape = equation.results[0].aval.shape
                return self.add_call(lambda fill: lax.broadcast(fill, shape), operands[1])
        copy = Equation(equation.traced, operands, [])
        copy.results = [Value(value.aval, None, copy) for value in equation.results]
        self.equations.append(copy)
        return copy.results

    def _expand(self, equation: Equation, operands: list[Value]) -> list[Value]:
        expansion = EXPANSIONS[equation.name]
        params = {key: value for key, value in equation.params.items() if key not in PLACEMENTS}
        if unknown := sorted(params.keys() - inspect.signature(expansion).parameters):
            raise NoKernelError(f"{equation.name} has the unknown parameter {unknown[0]}", equation)
        for value in (*operands, *equation.results):
            check_dtype(value, equation)
        start = len(self.equations)
        try:
            results = self.add_call(functools.partial(expansion, **params), *operands)
        except NoKernelError as refusal:
            raise NoKernelError(str(refusal), equation) from refusal
        for added in self.equations[start:]:
            added.traced = added.traced.replace(source_info=equation.traced.source_info)
        return results

    def _add_branches(self, cond: Equation, operands: list[Value]) -> list[Value]:
        index, *given = operands
        branches = cond.params["branches"]
        if platforms := cond.params.get("branches_platforms"):
            fits = [names is None or "cuda" in names for names in platforms]
            if not any(fits):
                raise NoKernelError("its step has no branch for CUDA", cond)
            return self.add_jaxpr(branches[fits.index(True)], given)
        outer = self.is_chosen
        cases = []
        for number, branch in enumerate(branches):
            enclosing = [] if outer is None else [outer]
            is_chosen = functools.partial(_is_branch, number, len(branches))
            (self.is_chosen,) = self.add_call(is_chosen, index, *enclosing)
            cases.append(self.add_jaxpr(branch, given))
        self.is_chosen = outer
        return [self.add_call(lax.select_n, index, *same)[0] for same in zip(*cases, strict=True)]

    def _add_solve(self, solve: Equation, operands: list[Value]) -> list[Value]:
        counts = solve.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        given = operands[start : start + counts.solve] + operands[sum(counts) :]
        return self.add_jaxpr(solve.params["jaxprs"].solve, given)

    def _add_scan(self, scan: Equation, operands: list[Value]) -> list[Value]:
        """Its outputs are carried too, and a counter picks each step's rows."""
        constant_count, count = jaxprs.scan_counts(scan.traced)
        constants = operands[:constant_count]
        stacks = operands[constant_count + count :]
        steps, is_reversed = scan.params["length"], scan.params["reverse"]
        step = from_jaxpr(jaxprs.body_of(scan.traced), is_inlined)

        def advance(body: Flattener, time: Value, *state: Value) -> list[Value]:
            rows = [body.add_call(_row_at, stack, time)[0] for stack in stacks]
            results = body.add_graph(step, [*constants, *state[:count], *rows])
            pairs = zip(state[count:], results[count:], strict=True)
            return results[:count] + [body.add_call(_with_row, *pair, time)[0] for pair in pairs]

        outputs = [value.aval for value in scan.results[count:]]
        state = operands[constant_count : constant_count + count]
        state += self.add_call(lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in outputs])
        times = range(steps)[:: -1 if is_reversed else 1]
        if steps <= _MOST_UNROLLED:
            for time in times:
                state = advance(self, _integer(time), *state)
            return state
        first = [_integer(times[0]), *state]
        carries = like(first)
        body = self.inner()
        following = body.add_call(lax.add, carries[0], _integer(times.step))
        following += advance(body, *carries)
        graph = Graph(carries, body.equations, following)
        return self.add_repeat(scan, graph, first, steps=steps)[1:]


def graphs_of_while(loop: Equation, operands: Sequence[Value]) -> tuple[Graph, Graph, list[Value]]:
    """Its condition and its step, which take the carries alone, and the first carries."""
    middle = loop.params["cond_nconsts"]
    end = middle + loop.params["body_nconsts"]
    first = list(operands[end:])

    def graph_of(jaxpr: AnyJaxpr, constants: Sequence[Value]) -> Graph:
        carries = like(first)
        graph = from_jaxpr(jaxpr, is_inlined, [*constants, *carries])
        return Graph(carries, graph.equations, graph.results)

    condition = graph_of(loop.params["cond_jaxpr"], operands[:middle])
    return condition, graph_of(loop.params["body_jaxpr"], operands[middle:end]), first


_DTYPES = {
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "key<fry>"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


def check_dtype(value: Value, equation: Equation) -> None:
    if not isinstance(value.aval, ShapedArray):
        raise NoKernelError(f"its step has a {value.aval}, which is no array", equation)
    if str(value.aval.dtype) not in _DTYPES:
        raise NoKernelError(f"its step has an array of {value.aval.dtype}", equation)


def _where_going(going: Array, following: Array, carry: Array) -> Array:
    flags = lax.broadcast_in_dim(going, carry.shape, range(going.ndim))
    return lax.select(flags, following, carry)


def _is_branch(number: int, count: int, index: Array, *enclosing: Array) -> Array:
    return functools.reduce(jnp.logical_and, enclosing, jnp.clip(index, 0, count - 1) == number)


def _row_at(stack: Array, time: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, time, keepdims=False, allow_negative_indices=False)


def _with_row(stack: Array, row: Array, time: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, row, time, 0, allow_negative_indices=False)
