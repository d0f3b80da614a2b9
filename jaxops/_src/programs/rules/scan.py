"""The rule for a `scan`: it is split into its recurrences, and each goes to what suits it."""

import contextlib
from collections.abc import Iterator, Sequence

from jax import Array, lax

from jaxops._src.codegen.expression import UntranslatableError
from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, bind
from jaxops._src.programs.loops import hoisting, memory
from jaxops._src.programs.loops.assignment import check_may_gain, schedule_for
from jaxops._src.programs.loops.deferred import run_loop
from jaxops._src.programs.loops.fingerprints import fingerprint, first_of_its_kind
from jaxops._src.programs.loops.forms import LoopForms
from jaxops._src.programs.loops.loop import Loop, read_loop
from jaxops._src.programs.loops.sites import check_site
from jaxops._src.programs.rule import (
    Gain,
    LeftAloneError,
    Match,
    Rewrite,
    Settings,
)


class _ScanRule:
    sites = frozenset({"scan"})

    def match(self, site: Equation, graph: Graph) -> Match[Loop] | None:
        if hoisting.is_one_step(site):
            return None
        if "transpose(" in str(site.traced.source_info.name_stack):
            raise LeftAloneError("it is another loop's backward pass; put accelerate inside grad")
        check_site(site)
        loop = read_loop(site, graph)
        _check_step(loop)
        check_may_gain(loop)
        return Match(first_of_its_kind(fingerprint(loop), loop), site.operands)

    def cost(self, plan: Loop, settings: Settings) -> Gain:
        with _tracing_rules():
            schedule = schedule_for(plan, settings)
            bytes_per_step = memory.step_bytes(schedule)
        steps = memory.steps_without_gradient(plan.time, bytes_per_step, copies=1)
        return Gain(schedule.description, steps * bytes_per_step.forward)

    def emit(
        self, plan: Loop, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        # `checkify` cannot look into our primitive. Without it, JAX drops this unused scan.
        bind(Equation(plan.scan, [], []), lax.stop_gradient(list(operands)))
        return run_loop(LoopForms(schedule_for(plan, settings), rewrite), operands)


RULE = _ScanRule()


@contextlib.contextmanager
def _tracing_rules() -> Iterator[None]:
    """A custom rule may raise, which is no fault in a program that never differentiates it."""
    try:
        yield
    except UntranslatableError as error:
        raise LeftAloneError(f"its step has {error}") from error


def _check_step(loop: Loop) -> None:
    for equation in loop.step.equations:
        if loop.per_step.isdisjoint(equation.results):
            if equation.name == "rng_uniform":
                raise LeftAloneError("its step draws random numbers without a key", equation)
            # A custom VJP need not be linear, so it must see each step's cotangent, not their sum.
            calls = map(jaxprs.kind_of, jaxprs.walk(equation.traced))
            if "custom_vjp_call" in calls:
                raise LeftAloneError("its step has a custom VJP on a weight", equation)
