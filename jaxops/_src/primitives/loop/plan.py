"""Chooses how many threads share an example: it writes the kernel for each, and estimates it."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax

from jaxops._src.primitives.loop import estimate
from jaxops._src.primitives.loop.estimate import Profile
from jaxops._src.primitives.loop.reading.axis_labels import term_count
from jaxops._src.primitives.loop.reading.examples import Examples, find_examples
from jaxops._src.primitives.loop.reading.flattening import Repeat
from jaxops._src.primitives.loop.reading.program import Program
from jaxops._src.primitives.loop.refusal import NoKernelError
from jaxops._src.primitives.loop.writing.kernel import Kernel, write_kernel
from jaxops._src.primitives.loop.writing.scalars import MOST_STATEMENTS, TooLargeError
from jaxops._src.primitives.loop.writing.source import Launch, source_of

# For tests and for fitting: `with forced_team(64):`. The estimate then refuses nothing either.
forced_team = jax.make_user_context(default_value=None)

_WARP = 32
_LARGEST_TEAM = 1024
# Every GPU from sm_80 on gives a block this much.
_MOST_SHARED_BYTES = 96 * 1024
_MOST_LOCAL_BYTES = 4096
# A kernel's parameters take up to 4 KiB.
_MOST_ARRAYS = 500
_MOST_EXAMPLES = 2**31 - 1 - _LARGEST_TEAM
# Past so many operations for each thread, a larger team is always quicker, and quicker to write.
_AMPLE_WORK = 3000


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    examples: Examples
    kernel: Kernel
    launch: Launch
    profile: Profile

    @property
    def team_size(self) -> int:
        return self.kernel.code.team_size

    @property
    def blocks(self) -> int:
        return math.ceil(self.kernel.example_count * self.team_size / self.launch.threads)

    def microseconds(self) -> float:
        return self.profile.microseconds()

    @functools.cached_property
    def shared_bytes(self) -> int:
        teams = 0 if self.team_size == 1 else self.launch.threads // self.team_size
        return teams * estimate.bytes_of_buffers(self.kernel)

    @functools.cached_property
    def source(self) -> str:
        return source_of(self.kernel, self.launch)


def _operation_counts(program: Program, examples: Examples) -> Iterator[int]:
    """For each equation of one example, about as many as its statements."""
    for equation in program.equations:
        sizes = [math.prod(examples.shape_of(value)) for value in equation.results]
        operands = [math.prod(examples.shape_of(value)) for value in equation.operands]
        if equation.name == "dot_general":
            yield sizes[0] * term_count(equation, examples.shape_of(equation.operands[0]))
        elif equation.name.startswith("reduce_"):
            yield operands[0]
        elif isinstance(equation, Repeat):
            yield from (math.prod(examples.shape_of(value)) for value in equation.body.results)
        else:
            yield max(sizes)


def team_sizes(program: Program, examples: Examples) -> list[int]:
    counts = list(_operation_counts(program, examples))
    states = [math.prod(examples.shape_of(carry)) for carry in program.loop.carries]
    sizes = {2**power for power in range(_LARGEST_TEAM.bit_length()) if 2**power < 2 * max(counts)}
    sizes |= {math.ceil(state / _WARP) * _WARP for state in states if _WARP < state < _LARGEST_TEAM}
    if any(isinstance(one, Repeat) and one.steps is None for one in program.equations):
        # Teams in one warp would leave the loop at different times.
        sizes = {size if size == 1 else max(size, _WARP) for size in sizes}
    if max(counts) <= 4:
        return [1]
    small = [size for size in sizes if sum(counts) <= _AMPLE_WORK * size]
    fitting = [size for size in sizes if sum(counts) <= MOST_STATEMENTS * size]
    return sorted(small or sorted(fitting)[-1:])


def _plan_for(program: Program, examples: Examples, team_size: int) -> Plan:
    kernel = write_kernel(program, examples, team_size)
    plan = Plan(program, examples, kernel, *estimate.launch_for(kernel))
    local_bytes = estimate.bytes_of_buffers(kernel) if team_size == 1 else 0
    if plan.shared_bytes > _MOST_SHARED_BYTES or local_bytes > _MOST_LOCAL_BYTES:
        raise TooLargeError
    return plan


def _too_large(program: Program, examples: Examples) -> NoKernelError:
    counts = _operation_counts(program, examples)
    state = sum(math.prod(examples.shape_of(carry)) for carry in program.loop.carries)
    one = f"each of its {examples.count:,} examples" if examples.count > 1 else "its one example"
    reason = f"{one} has a state of {state:,} elements and about {sum(counts):,} operations a step"
    mixes = "; an operation mixes its first axis" if examples.mixing else ""
    return NoKernelError(f"{reason}, which is too much for a block{mixes}", examples.mixing)


def plans_for(program: Program, examples: Examples | None = None) -> Iterator[Plan]:
    """For each size of team that fits. It raises `NoKernelError` if none does."""
    if len(program.kernel.arguments) + len(program.kernel.results) > _MOST_ARRAYS:
        raise NoKernelError(f"it reads and writes over {_MOST_ARRAYS} arrays")
    examples = examples or find_examples(program)
    if examples.count > _MOST_EXAMPLES:
        raise NoKernelError("it has 2^31 examples or more")
    has_any = False
    for team_size in [forced_team.value] if forced_team.value else team_sizes(program, examples):
        try:
            plan = _plan_for(program, examples, team_size)
        except TooLargeError:
            continue
        has_any = True
        yield plan
    if not has_any:
        raise _too_large(program, examples)


def check_gain(microseconds: float, plan: Plan) -> None:
    in_xla = estimate.microseconds_in_xla(plan.program, math.prod(plan.examples.shard_counts))
    if microseconds > in_xla and not forced_team.value:
        raise NoKernelError("by an estimate, its step has enough work to keep XLA's loop as busy")


def quickest_plan(program: Program, examples: Examples) -> Plan:
    return min(plans_for(program, examples), key=Plan.microseconds)


def choose_plan(program: Program, devices: int = 1) -> Plan:
    """For one of so many devices that share its examples."""
    plan = quickest_plan(program, find_examples(program, devices))
    check_gain(plan.microseconds(), plan)
    return plan
