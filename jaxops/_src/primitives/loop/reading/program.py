"""A loop, divided into what its kernel runs and what XLA computes for that beforehand."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxops._src.codegen.table import TYPED_ELEMENTWISE
from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr
from jaxops._src.primitives.loop.reading import flattening
from jaxops._src.primitives.loop.reading.flattening import Flattener, Repeat
from jaxops._src.primitives.loop.reading.raveling import unravel
from jaxops._src.primitives.loop.refusal import NoKernelError

LOOPS = frozenset({"scan", "while"})
# A kernel computes these before its first step, if they read only constants. XLA does the others.
_LIGHT = TYPED_ELEMENTWISE | {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "iota", "select_n"),
    *("convert_element_type", "stop_gradient", "copy", "name", "pvary"),
}
# Another `while` may never end, and `rng_uniform` draws anew in each step.
_STAYS_IN_STEP = {"while", "rng_uniform"}
_MOST_ELEMENTS = 2**31 - 1
_SHORTEST_ROW = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    before: Graph  # from the loop's operands to the kernel's arguments
    kernel: Graph  # Its last equation is the loop, and its results are the loop's.
    # For an argument or result that is transposed next to the loop: its axes as memory has them.
    orders: dict[Value, tuple[int, ...]]

    @property
    def loop(self) -> Repeat:
        loop = self.kernel.equations[-1]
        assert isinstance(loop, Repeat)
        return loop

    @functools.cached_property
    def equations(self) -> list[Equation]:
        """Of the kernel, at any depth."""
        return list(_walk(self.kernel))

    @functools.cached_property
    def values(self) -> list[Value]:
        values = [value for one in self.equations for value in (*one.operands, *one.results)]
        for loop in self.equations:
            if isinstance(loop, Repeat):
                values += [*loop.body.arguments, *loop.body.results]
        return list(dict.fromkeys(values))

    def order_of(self, value: Value) -> tuple[int, ...]:
        return self.orders.get(value, tuple(range(value.aval.ndim)))


def _walk(graph: Graph) -> Iterator[Equation]:
    for equation in graph.equations:
        if isinstance(equation, Repeat):
            yield from _walk(equation.body)
        yield equation


def is_number(value: Value) -> bool:
    """Whether it goes into the kernel's text. All other constants are arguments."""
    is_on_host = value.constant is not None and not isinstance(value.constant, jax.Array)
    return is_on_host and value.aval.size == 1


def read_program(loop: Equation, outer: Graph) -> Program:
    """`outer` holds the loop."""
    operands = flattening.like(loop.operands)
    add = _add_scan if loop.name == "scan" else _add_while
    alone = Equation(loop.traced, operands, loop.results)
    orders = [order_in_memory(value, outer) for value in loop.operands + loop.results]
    return program_of(operands, functools.partial(add, alone), orders)


def program_of(
    operands: list[Value],
    add_loop: Callable[[Flattener, list[Equation]], list[Value]],
    orders: Sequence[tuple[int, ...] | None] = (),
) -> Program:
    """`add_loop` also lists the work for XLA. `orders` are the operands' and then the results'."""
    before = list[Equation]()
    flattener = Flattener()
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        results = add_loop(flattener, before)

    kernel = Graph([], flattener.equations, results).pruned()
    arguments = [value for value in flattening.read_from_outside(kernel) if not is_number(value)]
    pairs = zip(operands + results, orders, strict=False)
    program = Program(
        before=Graph(operands, before, arguments).pruned(),
        kernel=Graph(arguments, kernel.equations, results),
        orders={value: order for value, order in pairs if order},
    )
    unravel(program.equations, results)
    _check_values(program)
    return program


def _add_scan(scan: Equation, flattener: Flattener, before: list[Equation]) -> list[Value]:
    constant_count, count = jaxprs.scan_counts(scan.traced)
    constants = scan.operands[:constant_count]
    body = jaxprs.body_of(scan.traced)
    variables = jaxprs.without_constants(body).invars[constant_count:]
    arguments = [Value(jaxprs.aval_of(variable)) for variable in variables]
    whole = from_jaxpr(body, flattening.is_inlined, [*constants, *arguments])
    step = without_constant_work(Graph(arguments, whole.equations, whole.results), before)
    inner = flattener.inner()
    results = inner.add_graph(step, arguments)
    return flattener.add_repeat(
        scan,
        Graph(arguments, inner.equations, results),
        scan.operands[constant_count : constant_count + count],
        stacks=scan.operands[constant_count + count :],
        outputs=scan.results[count:],
        steps=scan.params["length"],
        is_reversed=scan.params["reverse"],
    )


def _add_while(loop: Equation, flattener: Flattener, before: list[Equation]) -> list[Value]:
    *graphs, first = flattening.graphs_of_while(loop, loop.operands)
    condition, step = (without_constant_work(graph, before) for graph in graphs)
    return flattener.add_while(loop, condition, step, first)


def without_constant_work(step: Graph, before: list[Equation]) -> Graph:
    """Moves to `before` the products, sums and the like that are the same in every step."""
    step = step.pruned()
    staying = [
        value
        for equation in step.equations
        if not _STAYS_IN_STEP.isdisjoint(map(jaxprs.kind_of, jaxprs.walk(equation.traced)))
        for value in equation.results
    ]
    varying = step.reached_from([*step.arguments, *staying])
    heavy = [
        value
        for equation in step.equations
        if equation.name not in _LIGHT and equation.operands
        for value in equation.results
        if value not in varying
    ]
    needed = step.between([], heavy).equations  # with those that have effects
    moved = {one: None for one in needed if varying.isdisjoint(one.results)}
    before += moved
    return Graph(step.arguments, [one for one in step.equations if one not in moved], step.results)


def order_in_memory(value: Value, graph: Graph) -> tuple[int, ...] | None:
    """Of an array that is transposed from another, or only into another, if its rows stay whole.

    A kernel then reads or writes the other array in place. `vmap` moves time to the front so.
    """
    users = [] if value in graph.results else graph.users[value]
    if value.producer and value.producer.name == "transpose":
        order = tuple(np.argsort(value.producer.params["permutation"]).tolist())
    elif [user.name for user in users] == ["transpose"]:
        order = tuple(users[0].params["permutation"])
    else:
        return None
    kept = itertools.takewhile(lambda axis: order[axis] == axis, reversed(range(len(order))))
    return order if math.prod(value.aval.shape[axis] for axis in kept) >= _SHORTEST_ROW else None


def _check_values(program: Program) -> None:
    loop = program.loop
    stacks = {*loop.operands[loop.carry_count : len(loop.body.arguments)]}
    stacks.update(loop.results[loop.carry_count :])
    for equation in program.equations:
        for value in (*equation.operands, *equation.results):
            flattening.check_dtype(value, equation)
            if value.aval.size == 0:
                raise NoKernelError("it has an empty array", equation)
            # Only the step's own place in a stack is counted in 64 bits.
            is_by_step = value in stacks and program.order_of(value)[0] == 0
            size = value.aval.size // value.aval.shape[0] if is_by_step else value.aval.size
            if size > _MOST_ELEMENTS:
                raise NoKernelError("it has an array of over 2^31 elements", equation)
    if (loop.steps or 0) > _MOST_ELEMENTS // 2:
        raise NoKernelError("it has over 2^30 steps")
