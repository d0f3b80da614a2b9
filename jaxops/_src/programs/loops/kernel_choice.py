"""When a loop goes to a loop kernel."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.core import AbstractValue
from jax.extend.core import unmapped_aval

from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.graph import Equation
from jaxops._src.core.held_functions import Function
from jaxops._src.core.primitive import Caller, with_moving
from jaxops._src.core.sharding import device_count
from jaxops._src.primitives.loop import WHY_NOT_ON_CPU, HeldLoop, Plan, Rounds, run_held, traced
from jaxops._src.programs import reproducibility
from jaxops._src.programs.associative.neighbours import Neighbours
from jaxops._src.programs.loops.fingerprints import fingerprint_of, first_of_its_kind
from jaxops._src.programs.loops.runners.plain import PlainRunner
from jaxops._src.programs.loops.runners.runner import Steps, bytes_of
from jaxops._src.programs.rule import LeftAloneError, Settings

_FEWEST_STEPS = 8
_WARP = 32
# More would not stay in a block's registers beside their gradient, which undoes a split's gain.
_MOST_WEIGHTS_OF_PART = 2**15
# Two warps for each of an H100's multiprocessors, in float32.
_WIDE_STATE_BYTES = 2**15
_CACHE_BYTES = 48 * 2**20


def check_platform(settings: Settings) -> None:
    if settings.platform != "cuda":
        raise LeftAloneError(WHY_NOT_ON_CPU)
    if reason := settings.problem(compiles=True):
        raise LeftAloneError(reason)


def check_scan(scan: Equation) -> None:
    if scan.params["length"] < _FEWEST_STEPS:
        raise LeftAloneError(f"a kernel pays from {_FEWEST_STEPS} steps on")
    if jaxprs.scan_counts(scan.traced)[1] == 0:
        raise LeftAloneError("it only maps or adds up its inputs; with memory to spare, use vmap")


def held(function: Function, types: Sequence[AbstractValue]) -> HeldLoop:
    """One for equal functions, so that a model's equal layers are planned once."""
    jaxpr = traced(function, types)
    return first_of_its_kind(fingerprint_of(jaxpr), HeldLoop(jaxpr))


class Candidate:
    """A loop for a rule's plan. It is traced only when it is needed, which on a CPU is never."""

    def __init__(self, function: Function, types: Sequence[AbstractValue]) -> None:
        self._held: HeldLoop | Callable[[], HeldLoop] = functools.partial(held, function, types)

    @property
    def held(self) -> HeldLoop:
        if not isinstance(self._held, HeldLoop):
            self._held = self._held()  # A cached plan then keeps no part of the program alive.
        return self._held

    def __hash__(self) -> int:
        return hash(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and other.held is self.held


def run(loop: HeldLoop, operands: Sequence[Array], settings: Settings) -> list[Array]:
    # `checkify` cannot look into our primitive. Without it, JAX drops this unused copy.
    loop.as_written(*lax.stop_gradient(list(operands)))
    return run_held(loop, operands, settings.caller("loop_kernel"))


class AlwaysGains:
    """The `Speed` of a part that stays a `scan`, and so reaches the rule for loop kernels."""

    trains_faster_without_kernel = False

    def has_kernel(self, copies: int, *, trains: bool) -> bool:
        return True


def takes_part(runner: PlainRunner, settings: Settings) -> bool:
    part, time = runner.part, runner.part.loop.time
    if settings.platform != "cuda" or settings.problem(compiles=True) or time < _FEWEST_STEPS:
        return False
    fixed = [value for value in part.operands if value not in part.varying]
    fixed = [value for value in fixed if value.constant is None]
    if part.has_product and sum(value.aval.size for value in fixed) > _MOST_WEIGHTS_OF_PART:
        return False

    def alone(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        constants, stacks = (dict(zip(one, given, strict=False)) for one in (fixed, runner.needs))
        last, outputs = runner.run(Steps(time, constants, stacks), list(given))
        return last + outputs

    rows = [value.aval for value in runner.needs]
    types = [*(value.aval for value in fixed), *(unmapped_aval(time, 0, aval) for aval in rows)]
    return held(alone, [*types, *(carry.aval for carry in part.carries)]).refusal is None


def describe_kernel(loop: HeldLoop, settings: Settings) -> str:
    """Raises `LeftAloneError` if there is none."""
    if refusal := loop.refusal:
        raise LeftAloneError(str(refusal), refusal.obstacle)
    if settings.reproducible:
        _check_without_atomics(loop)
    chosen = next(one for one in loop.plans.values() if isinstance(one, Plan | Rounds))
    plan = chosen.plan if isinstance(chosen, Rounds) else chosen
    size = plan.team_size
    team = "a thread" if size == 1 else "a warp" if size == _WARP else f"{size} threads"
    count = plan.kernel.example_count
    examples = "its one example" if count == 1 else f"each of {count:,} examples"
    rounds = ", in rounds, since they wait for each other" if isinstance(chosen, Rounds) else ""
    return f"as a loop kernel, with {team} for {examples}{rounds}"


def _check_without_atomics(loop: HeldLoop) -> None:
    """A derivative's loop may be too large for a kernel, and no rule would see its sums."""
    for body in (body for one in loop.loops for body in jaxprs.bodies_of(one.traced)):
        if equation := reproducibility.first_collision(body):
            raise LeftAloneError("reproducible is set, and its step has a sum of its own", equation)


def is_wide(state_bytes: int, steps: int, neighbours: Neighbours) -> bool:
    """Whether a loop kernel that builds a scan's terms beats `linear_scan`, which reads them.

    It takes the steps in order, so it needs many channels, and inputs that are smaller than a term.
    """
    stacks = {use.value for use in neighbours.leaves if use.time_axis is not None}
    shared = [use.value for use in neighbours.leaves if use.time_axis is None]
    dtypes = [value.aval.dtype for value in shared if value.constant is None]
    # A scan would add up a half's gradient in its own dtype.
    has_halves = any(accumulation_dtype(dtype) != dtype for dtype in filter(is_inexact, dtypes))
    on_device = state_bytes // device_count(use.value.aval for use in neighbours.leaves)
    is_large = on_device >= _WIDE_STATE_BYTES and steps * on_device >= _CACHE_BYTES
    return is_large and not has_halves and bytes_of(stacks) <= steps * state_bytes


def takes_both_passes(loop: HeldLoop, settings: Settings) -> bool:
    """For a site that has other kernels, and so must not be left with a loop of XLA's."""
    if settings.platform != "cuda" or settings.problem(compiles=True) or loop.refusal:
        return False
    return _takes_gradient(loop, settings.caller("loop_kernel"))


@functools.lru_cache(maxsize=64)
def _takes_gradient(loop: HeldLoop, caller: Caller) -> bool:
    def pulled_back(*operands: Array) -> Sequence[Array]:
        moving = [is_inexact(operand.dtype) for operand in operands]
        function, points = with_moving(
            lambda *given: run_held(loop, given, caller), operands, moving
        )
        results, pull_back = jax.vjp(function, *points)
        return pull_back(results)

    equations = traced(pulled_back, loop.jaxpr.in_avals).eqns
    passes = [equation.params["loop"] for equation in equations if "loop" in equation.params]
    return not any(one.refusal for one in passes)
