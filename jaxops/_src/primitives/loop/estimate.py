"""How long a loop takes on an H100, as a kernel and as XLA runs it, in microseconds.

`CYCLES` was fitted on an H200. `python -m benchmarks.fit_loops` fits it to the GPU at hand.
"""

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from jaxops._src.core.graph import Equation, Graph
from jaxops._src.primitives.loop.reading.axis_labels import REDUCTIONS, term_count
from jaxops._src.primitives.loop.reading.flattening import Repeat
from jaxops._src.primitives.loop.reading.program import Program
from jaxops._src.primitives.loop.writing import numbers, scalars
from jaxops._src.primitives.loop.writing.kernel import Kernel
from jaxops._src.primitives.loop.writing.scalars import Body, Kind, Scalar
from jaxops._src.primitives.loop.writing.source import BUFFER_ALIGNMENT, Launch

_MULTIPROCESSORS = 132
_SCHEDULERS = 4  # of each
_REGISTERS = 2**16  # of each
_MOST_THREADS = 2048  # on each
_MOST_REGISTERS = 255  # of a thread
_SPARE_REGISTERS = 24
_WARP = 32
_CYCLES_IN_MICROSECOND = 1755
# A trip to memory, with room for a busy bus.
_FETCH_CYCLES = 4000
_MOST_CHUNK = 64
_CACHED_CHUNK = 16
_CHUNKS_TO_CACHE = 4
_LIKELY_CACHED_BYTES = 16 * 2**20
_LEAST_ROOM = 16  # registers
_MOST_UNROLLED_INSTRUCTIONS = 2000
# No shape tells how long a `while` runs.
_ASSUMED_STEPS = 16


class Work(NamedTuple):
    """Of one step. The same fields hold the cycles that each unit takes."""

    chain: float  # the cycles of the longest path from a carry to a next one
    instructions: float  # of a warp
    passes: float  # of its shuffles and its accesses to memory


class Cycles(NamedTuple):
    alone: Work  # where a scheduler has one warp, and so waits
    crowded: Work  # for each warp of a scheduler that has enough to do


CYCLES = Cycles(alone=Work(0.49, 1.08, 7.28), crowded=Work(0.0, 0.97, 5.74))


class Profile(NamedTuple):
    """All that an estimate needs to know of a kernel."""

    work: Work
    steps: int
    waves: int  # in which the GPU takes the examples
    warps: float  # that one scheduler has at a time

    def cycles_of_step(self, cycles: Cycles = CYCLES) -> float:
        alone, crowded = (sum(map(operator.mul, self.work, each)) for each in cycles)
        return math.hypot(alone, crowded * (self.warps - 1))

    def microseconds(self, cycles: Cycles = CYCLES) -> float:
        return self.steps * self.waves * self.cycles_of_step(cycles) / _CYCLES_IN_MICROSECOND


def _work(body: Body) -> Work:
    inside, _ = scalars.divided(body)
    instructions = passes = 0.0
    finished = dict.fromkeys(body.carries, 0.0)
    for scalar in inside:
        cycles = float(scalar.cost.cycles)
        instructions += scalar.cost.instructions
        passes += scalar.cost.passes
        if scalar.body:
            inner, steps = _work(scalar.body), scalar.body.steps or _ASSUMED_STEPS
            cycles += steps * inner.chain
            instructions += steps * inner.instructions
            passes += steps * inner.passes
        if starts := [finished[operand] for operand in scalar.operands if operand in finished]:
            finished[scalar] = max(starts) + cycles
    chain = max((finished.get(scalar, 0.0) for scalar in body.next), default=0.0)
    return Work(chain, instructions, passes)


def _words(values: Iterable[Scalar]) -> int:
    held = (one for one in values if one.kind not in (Kind.LITERAL, Kind.BUFFER))
    return sum(math.ceil(numbers.bytes_of(one.type) / 4) for one in held)


def _buffers(roots: Iterable[Scalar], done: set[Scalar]) -> Iterable[Scalar]:
    for scalar in scalars.in_order(roots, done):
        if scalar.kind is Kind.BUFFER:
            yield scalar
        if scalar.body:
            yield from _buffers([*scalar.body.next, *scalar.body.effects], done)


def bytes_of_buffers(kernel: Kernel) -> int:
    """Of one team."""
    buffers = _buffers([kernel.loop, *kernel.last_writes], set())
    sizes = (buffer.length * numbers.bytes_of(buffer.type) for buffer in buffers)
    return sum(math.ceil(size / BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT for size in sizes)


def _argument_bytes(kernel: Kernel) -> int:
    return sum(pointer.type.size * pointer.type.dtype.itemsize for pointer in kernel.arguments)


def launch_for(kernel: Kernel) -> tuple[Launch, Profile]:
    body, team_size = kernel.body, kernel.code.team_size
    all_warps = math.ceil(kernel.example_count * team_size / _WARP)
    # Few examples go to many multiprocessors.
    is_crowded = all_warps > 2 * _MULTIPROCESSORS * _SCHEDULERS
    threads = team_size if team_size > _WARP else _WARP * (_SCHEDULERS if is_crowded else 1)
    most_registers = min(_MOST_REGISTERS, _REGISTERS // threads)

    inside, outside = scalars.divided(body)
    fetched = _words(scalar for scalar in inside if scalar.kind is Kind.FETCH)
    kept = _words([*outside, *body.carries]) + _SPARE_REGISTERS
    work = _work(body)
    spilled = max(kept + 2 * fetched - most_registers, 0)
    work = work._replace(passes=work.passes + 2 * spilled)

    def profile_with(chunk: int) -> Profile:
        registers = min(kept + 2 * chunk * fetched, most_registers)
        resident = min(_REGISTERS // registers, _MOST_THREADS) // threads * threads // _WARP
        on_each = math.ceil(all_warps * _WARP / threads / _MULTIPROCESSORS) * threads // _WARP
        waves = math.ceil(on_each / resident)
        warps = max(on_each / waves / _SCHEDULERS, 1)
        return Profile(work, body.steps or _ASSUMED_STEPS, waves, warps)

    # Fetching may take the registers that the resident warps leave.
    room = min(most_registers, int(_REGISTERS / _WARP / _SCHEDULERS / profile_with(1).warps)) - kept
    room = max(room, min(_LEAST_ROOM, most_registers - kept))
    limits = [
        math.ceil(_FETCH_CYCLES / max(profile_with(1).cycles_of_step(), 1)),
        room // max(2 * fetched, 1),
        int(_MOST_UNROLLED_INSTRUCTIONS // max(work.instructions, 1)),
        body.steps or 1,
    ]
    # A lone warp stalls on a long burst of reads from memory, and not on one from the cache.
    is_hungry = limits[0] > _CACHED_CHUNK and profile_with(1).warps == 1
    calls_ahead = is_hungry and _argument_bytes(kernel) > _LIKELY_CACHED_BYTES
    most = max(min(*limits, _CACHED_CHUNK if calls_ahead else _MOST_CHUNK), 1)
    # Without a rest, no step needs a branch.
    divisors = (chunk for chunk in range(most, most // 2, -1) if (body.steps or 1) % chunk == 0)
    chunk = next(divisors, most)
    return Launch(threads, chunk, _CHUNKS_TO_CACHE * calls_ahead), profile_with(chunk)


# XLA's side, roughly: a launch for each group of operations that it cannot fuse, and their work.
_LAUNCH_MICROSECONDS = 1.5
_LAUNCHES_OF_ANY_STEP = 3
_BYTES_IN_MICROSECOND = 3e6
_PRODUCTS_IN_MICROSECOND = 1e8


def _of_equation(equation: Equation, shards: int) -> float:
    if isinstance(equation, Repeat):
        return (equation.steps or _ASSUMED_STEPS) * _of_step(equation.body, shards)
    if equation.name not in (*REDUCTIONS, "dot_general"):
        return 0
    sizes = [value.aval.size for value in (*equation.operands, *equation.results)]
    products = sizes[-1] * term_count(equation) if equation.name == "dot_general" else 0
    moving = 4 * sum(sizes) / _BYTES_IN_MICROSECOND
    return _LAUNCH_MICROSECONDS + (moving + products / _PRODUCTS_IN_MICROSECOND) / shards


def _of_step(step: Graph, shards: int) -> float:
    ends = [*step.arguments, *step.results]
    moving = sum(value.aval.size * value.aval.dtype.itemsize for value in ends)
    launches = _LAUNCHES_OF_ANY_STEP + len(step.results)
    own = launches * _LAUNCH_MICROSECONDS + moving / _BYTES_IN_MICROSECOND / shards
    return own + sum(_of_equation(equation, shards) for equation in step.equations)


def microseconds_in_xla(program: Program, shards: int) -> float:
    return _of_equation(program.loop, shards)
