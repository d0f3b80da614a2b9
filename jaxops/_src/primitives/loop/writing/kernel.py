"""Follows a program's equations, and gives the statements of its kernel."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.primitives.loop.reading.axis_labels import ELEMENTWISE
from jaxops._src.primitives.loop.reading.examples import TERMS, Examples
from jaxops._src.primitives.loop.reading.flattening import Repeat
from jaxops._src.primitives.loop.reading.program import Program
from jaxops._src.primitives.loop.writing import (
    arrays,
    elementwise,
    indexing,
    memory,
    numbers,
    scalars,
    sums,
    views,
)
from jaxops._src.primitives.loop.writing.arrays import Array, Held
from jaxops._src.primitives.loop.writing.context import Context, Writer
from jaxops._src.primitives.loop.writing.indices import Dynamic
from jaxops._src.primitives.loop.writing.memory import Pointer
from jaxops._src.primitives.loop.writing.scalars import Body, Code, Scalar

_WRITERS: dict[str, Writer] = {
    **dict.fromkeys(ELEMENTWISE, elementwise.write),
    **views.WRITERS,
    **indexing.WRITERS,
    **sums.WRITERS,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    code: Code
    example_count: int
    arguments: list[Pointer]  # the program's, and then a start for each divided dimension
    results: list[Pointer]
    loop: Scalar
    last_writes: list[Scalar]

    @property
    def body(self) -> Body:
        assert self.loop.body is not None
        return self.loop.body


def write_kernel(program: Program, examples: Examples, team_size: int) -> Kernel:
    def pointers(prefix: str, values: Sequence[Value]) -> list[Pointer]:
        counts = [tuple(map(examples.count_along, examples.shares_of(value))) for value in values]
        shapes = list(map(examples.shard_shape_of, values))
        return [
            Pointer(f"{prefix}{i}", value, shapes[i], program.order_of(value), counts[i])
            for i, value in enumerate(values)
        ]

    starts = {dimension: Value(ShapedArray((), np.int32)) for dimension in examples.shards}
    arguments = pointers("argument", [*program.kernel.arguments, *starts.values()])
    results = pointers("result", program.kernel.results)
    context = Context(Code(team_size), examples)
    writer = _Writer(context, {pointer.value: pointer for pointer in (*arguments, *results)})
    writer.arrays |= {pointer.value: memory.read(context, pointer) for pointer in arguments}
    for dimension, start in starts.items():
        context.starts[dimension] = Dynamic(context.code, writer.arrays[start].at(()))
    *prologue, loop = program.kernel.equations
    writer.add_graph(Graph([], prologue, loop.operands), depth=0)
    statement = writer.add_loop(program.loop, depth=1)
    last_writes = [
        effect
        for pointer in results
        if pointer.value in writer.arrays
        for effect in memory.write(context, pointer, writer.arrays[pointer.value])
    ]
    return Kernel(context.code, examples.count, arguments, results, statement, last_writes)


class _Writer:
    def __init__(self, context: Context, pointers: dict[Value, Pointer]) -> None:
        self.context = context
        self.pointers = pointers
        self.arrays = dict[Value, Array]()

    def array_of(self, value: Value) -> Array:
        if value in self.arrays:
            return self.arrays[value]
        scalar = numbers.literal(self.context.code, value.constant, value.aval.dtype)
        return Array(value.aval.shape, lambda _: scalar)

    def add_graph(self, graph: Graph, depth: int) -> None:
        computed = {value for equation in graph.equations for value in equation.results}
        read_once = {value for value in computed if len(graph.users[value]) == 1}
        read_once.difference_update(graph.results)
        for equation in graph.equations:
            if isinstance(equation, Repeat):
                self.add_loop(equation, depth + 1)
                continue
            results = self._results_of(equation, read_once)
            shortened = [arrays.shortened(self.context.code, array) for array in results]
            self.arrays.update(zip(equation.results, shortened, strict=True))

    def _results_of(self, equation: Equation, read_once: set[Value]) -> list[Array]:
        context = self.context
        operands = list(map(self.array_of, equation.operands))
        for place in range(len(operands))[TERMS.get(equation.name, slice(0))]:
            term, total = equation.operands[place], equation.results[0]
            operands[place] = context.as_share(operands[place], term, total)
        if equation.name == "threefry2x32":
            return elementwise.write_threefry(context, equation, operands)
        for place, operand in enumerate(equation.operands):
            product = operand.producer
            if operand in read_once and product and self._can_fuse(product, equation):
                factors = list(map(self.array_of, product.operands))
                other = operands[1 - place]
                return [elementwise.write_multiply_add(context, equation, place, factors, other)]
        return [_WRITERS[equation.name](context, equation, operands)]

    def _can_fuse(self, product: Equation, total: Equation) -> bool:
        """Whether the two become a multiply-add, if nothing else reads the product."""
        if product.name != "mul" or total.name not in ("add", "add_any", "sub"):
            return False
        value = product.results[0]
        dtypes = {one.aval.dtype for one in (*product.operands, value)}
        is_plain = dtypes in ({np.dtype(np.float32)}, {np.dtype(np.float64)})
        is_whole = not self.context.examples.shares_of(total.results[0])
        return is_plain and is_whole and not self.arrays[value].is_constant

    def _registers(self, sources: Sequence[Value], carries: Sequence[Value]) -> list[list[Scalar]]:
        context = self.context
        pairs = zip(sources, carries, strict=False)
        shares = [context.as_share(self.array_of(source), source, carry) for source, carry in pairs]
        return [list(arrays.hold(context.code, array).registers) for array in shares]

    def _hold(self, values: Sequence[Value], registers: Sequence[Sequence[Scalar]]) -> None:
        code = self.context.code
        for value, held in zip(values, registers, strict=False):
            shape = self.context.examples.shape_of(value)
            layout = arrays.layout_of(int(np.prod(shape)), code.team_size)
            self.arrays[value] = Held(code, shape, layout, held)

    def _any_is_going(self, flags: Sequence[Scalar], carry: Value) -> Scalar:
        code = self.context.code
        shape = self.context.examples.shape_of(carry)
        size = int(np.prod(shape))
        held = Held(code, shape, arrays.layout_of(size, code.team_size), flags)
        either = elementwise.binary(code, "or", carry.aval.dtype)
        return sums.pairwise(either, [held.element(i) for i in range(size)])

    def add_loop(self, loop: Repeat, depth: int) -> Scalar:
        context = self.context
        count = loop.carry_count
        first = self._registers(loop.operands, loop.carries)
        symbols = [[scalars.symbol(one.type, depth) for one in carry] for carry in first]
        self._hold(loop.carries, symbols)
        time = scalars.symbol("int32_t", depth)
        for row, stack in zip(loop.body.arguments[count:], loop.operands[count:], strict=False):
            self.arrays[row] = memory.read(context, self.pointers[stack], time)

        self.add_graph(loop.body, depth)
        following = self._registers(loop.body.results, loop.carries)
        effects = list[Scalar]()
        for row, stack in zip(loop.body.results[count:], loop.results[count:], strict=True):
            effects += memory.write(context, self.pointers[stack], self.array_of(row), time)

        carries, start, step = (list(itertools.chain(*one)) for one in (symbols, first, following))
        if loop.steps is None:
            carries.insert(0, scalars.symbol("bool", depth))
            start.insert(0, self._any_is_going(first[0], loop.carries[0]))
            step.insert(0, self._any_is_going(following[0], loop.carries[0]))
        body = Body(depth, carries, start, step, effects, time, loop.steps, loop.is_reversed)
        statement, last = scalars.loop_of(body)
        rest = iter(last[loop.steps is None :])
        self._hold(loop.results, [[next(rest) for _ in carry] for carry in symbols])
        return statement
