"""The rule for a `scan` whose step has one product with fixed weights, amid elementwise work."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from jax import Array, lax

from jaxops._src.codegen.expression import UntranslatableError
from jaxops._src.core.dtypes import NATIVE_FLOATS
from jaxops._src.core.graph import Equation, Graph, bind, without_repeats
from jaxops._src.core.notes import shapes_of
from jaxops._src.core.sharding import is_divided
from jaxops._src.primitives.cells.parser import ParseError
from jaxops._src.programs.loops import hoisting, memory
from jaxops._src.programs.loops.deferred import run_loop
from jaxops._src.programs.loops.engines import engine_for
from jaxops._src.programs.loops.fingerprints import fingerprint
from jaxops._src.programs.loops.forms import RecurrenceForms
from jaxops._src.programs.loops.joined_products import with_products_apart
from jaxops._src.programs.loops.loop import Loop, read_loop
from jaxops._src.programs.loops.recurrence import Recurrence, first_product, read_recurrence
from jaxops._src.programs.rule import (
    Gain,
    LeftAloneError,
    Match,
    Rewrite,
    Settings,
    refuse_unknown_parameters,
)

# In any version of JAX.
_SCAN_PARAMETERS = {
    *("jaxpr", "length", "reverse", "unroll"),
    *("num_consts", "num_carry", "ft_in", "ft_out"),
}


class _RecurrenceRule:
    sites = frozenset({"scan"})

    def match(self, site: Equation, graph: Graph) -> Match[Recurrence] | None:
        if hoisting.is_one_step(site):
            return None
        if "transpose(" in str(site.traced.source_info.name_stack):
            raise LeftAloneError("it is another loop's backward pass; put accelerate inside grad")
        _check_site(site)
        is_used = [bool(graph.users[value]) or value in graph.results for value in site.results]
        loop = read_loop(site.traced, is_used)
        _check_step(loop)
        try:
            return Match(_plan(_Keyed(fingerprint(loop), loop)), site.operands)
        except UntranslatableError as error:
            obstacle = error.equation if isinstance(error, ParseError) else None
            raise LeftAloneError(f"its step has {error}", obstacle) from error

    def cost(self, plan: Recurrence, settings: Settings) -> Gain:
        engine = engine_for(plan, settings)
        bytes_per_step = memory.step_bytes(plan, copies_streams=engine.copies_streams)
        added_bytes = min(plan.loop.time * bytes_per_step.forward, memory.SPARE_BYTES)
        return Gain(engine.description, added_bytes)

    def emit(
        self, plan: Recurrence, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        # `checkify` cannot look into our primitive. Without it, JAX drops this unused scan.
        bind(Equation(plan.loop.scan, [], []), lax.stop_gradient(list(operands)))
        return run_loop(RecurrenceForms(plan, engine_for(plan, settings), rewrite), operands)


RULE = _RecurrenceRule()


def _check_site(scan: Equation) -> None:
    avals = [value.aval for value in (*scan.operands, *scan.results)]
    refuse_unknown_parameters(scan, _SCAN_PARAMETERS)
    if scan.traced.effects:
        raise LeftAloneError("its step has effects")
    sizes = [scan.params["length"], *(size for aval in avals for size in aval.shape)]
    if not all(isinstance(size, int) for size in sizes):
        raise LeftAloneError("its sizes are symbolic")
    if is_divided(avals) or any(aval.sharding.mesh.explicit_axes for aval in avals):
        raise LeftAloneError("it is on a mesh; put it in shard_map")


def _check_step(loop: Loop) -> None:
    """What is quick to see, so that most other scans are left before their rules are traced."""
    in_every_step = loop.recurring | loop.varying
    for equation in loop.step.equations:
        if equation.name.startswith(("random_", "threefry", "rng_")):
            raise LeftAloneError("its step draws random numbers; draw them before it", equation)
        # A custom VJP need not be linear, so it must see each step's cotangent, not their sum.
        if equation.name == "custom_vjp_call" and in_every_step.isdisjoint(equation.results):
            raise LeftAloneError("its step has a custom VJP on a weight", equation)
    for place, carry in zip(loop.carry_places, loop.carries, strict=True):
        if carry.aval.dtype not in NATIVE_FLOATS or carry.aval.size == 0:
            kind = shapes_of([carry.aval])
            raise LeftAloneError(f"its carry {place} is {kind}, and the kernels carry only floats")
    first_product(loop)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    loop: Loop = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _plan(keyed: _Keyed) -> Recurrence:
    loop = dataclasses.replace(keyed.loop, step=without_repeats(keyed.loop.step))
    return read_recurrence(with_products_apart(loop))
