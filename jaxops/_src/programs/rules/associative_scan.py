"""The rule for a `lax.associative_scan` whose operator composes `h = a * h + b`."""

from collections.abc import Sequence

from jax import Array

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.primitives.scan.xla_form import FEW_STEPS
from jaxops._src.programs.associative import laws, on_chip, recurrences, sites
from jaxops._src.programs.associative.axes import MIXES_CHANNELS, TIME, Channels, Labels
from jaxops._src.programs.associative.chunked import ChunkedForms, ChunkedScan, peaks
from jaxops._src.programs.associative.laws import Role
from jaxops._src.programs.associative.neighbours import Use, read_neighbours
from jaxops._src.programs.associative.reading import Element, Origin, read_scan
from jaxops._src.programs.associative.recurrences import Operand, Recurrence
from jaxops._src.programs.associative.sources import source_of
from jaxops._src.programs.loops import kernel_choice
from jaxops._src.programs.loops.deferred import run_loop
from jaxops._src.programs.loops.sites import check_mesh
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings

# A recurrence for each of the scan's results that is needed, or one that may go in chunks.
_Plan = tuple[Recurrence, ...] | ChunkedScan
# Without a gradient, the kernel measured 0.7 times XLA's speed at 5 steps, 1.0 at 8 and 1.3 at 16.
_FEWEST_STEPS_ON_CPU = 16


class _AssociativeScanRule:
    sites = frozenset({sites.NAME})

    def match(self, site: Equation, graph: Graph) -> Match[_Plan]:
        _check_types(site)
        chain = sites.chain_of(site, graph)
        results = site.operands
        reading = read_scan(results, results[0].aval.shape[sites.time_axis(results[0])])
        operands = dict[Value, int]()
        plan = tuple(
            _recurrence(result, origin, labels, reading.channels, operands)
            for result, (origin, labels) in zip(results, reading.results, strict=True)
        )
        _check_unshared(reading.intermediates, results, graph)
        return _within_memory(plan, list(operands), chain, graph)

    def cost(self, plan: _Plan, settings: Settings) -> Gain:
        every = [plan.recurrence] if isinstance(plan, ChunkedScan) else plan
        states = [recurrence for recurrence in every if recurrence.role is Role.STATE]
        if not states:
            raise LeftAloneError("it is only a running product or flag, with no state to scan")
        step_count = states[0].steps
        if step_count <= FEW_STEPS:
            raise LeftAloneError(f"XLA fuses up to {FEW_STEPS} steps")
        if settings.platform == "cpu" and step_count < _FEWEST_STEPS_ON_CPU:
            raise LeftAloneError(f"on a CPU, XLA is as fast below {_FEWEST_STEPS_ON_CPU} steps")
        if isinstance(plan, ChunkedScan) and (loop := on_chip.kernel_for(plan, settings)):
            return Gain(kernel_choice.describe_kernel(loop, settings))
        return Gain("as linear_scan")

    def emit(
        self, plan: _Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = settings.caller("linear_scan")
        if isinstance(plan, ChunkedScan):
            if loop := on_chip.kernel_for(plan, settings):
                return kernel_choice.run(loop, operands, settings)
            return run_loop(ChunkedForms(plan, caller), operands)
        return [recurrences.run(recurrence, operands, caller) for recurrence in plan]


RULE = _AssociativeScanRule()


def _check_types(site: Equation) -> None:
    avals = [value.aval for value in (*site.operands, *site.results)]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise LeftAloneError("its sizes are symbolic")
    check_mesh(avals)
    if any(aval.size == 0 for aval in avals):
        raise LeftAloneError("it is empty")


def _check_unshared(intermediates: Sequence[Value], results: Sequence[Value], graph: Graph) -> None:
    """XLA would still compute the tree for whatever else reads it, beside our kernel."""
    inside = {value.producer for value in (*intermediates, *results)}
    is_read = not all(inside.issuperset(graph.users[value]) for value in intermediates)
    if is_read or not set(graph.results).isdisjoint(intermediates):
        raise LeftAloneError(
            "the program also needs its intermediate values; "
            "if that is for a derivative, put accelerate inside grad"
        )


def _within_memory(
    plan: tuple[Recurrence, ...], operands: list[Value], chain: list[Use], graph: Graph
) -> Match[_Plan]:
    parts = [(part, recurrence) for recurrence in plan for part in recurrence.operands]
    axes = {(part.number, part.axis_of(recurrence.time_axis)) for part, recurrence in parts}
    terms = [Use(operands[number], axis) for number, axis in sorted(axes, key=lambda pair: pair[0])]
    neighbours = read_neighbours(terms, chain, chain[0].value.aval.size)
    scan = ChunkedScan(plan[0], neighbours, *peaks(neighbours, graph))
    is_contracted = len(chain) > 1
    if scan.forward.is_lean and scan.backward.is_lean and not is_contracted:
        return Match(plan, operands)

    flips = {part.is_flipped for part, one in parts if part.axis_of(one.time_axis) is not None}
    is_in_order = flips == {plan[0].time.reverse} and not (is_contracted and True in flips)
    is_one_state = len(plan) == 1 and plan[0].role is Role.STATE and len(terms) == len(operands)
    if is_one_state and is_in_order:
        return Match(scan, [use.value for use in neighbours.leaves])
    if is_contracted or not (
        scan.forward.fits(scan.array_bytes) and scan.backward.fits(scan.array_bytes)
    ):
        raise LeftAloneError("its terms would take too much memory, and it cannot go in chunks")
    return Match(plan, operands)


def _recurrence(
    result: Value, origin: Origin, labels: Labels, channels: Channels, operands: dict[Value, int]
) -> Recurrence:
    """Numbers the arrays that it reads in `operands`."""
    role, parts = laws.prove(origin)
    of_result = channels.of(labels)
    varying = [channel for channel in of_result if channel is not None]
    if len(set(varying)) != len(varying):
        raise LeftAloneError(MIXES_CHANNELS)

    def operand_of(element: Element | None) -> Operand | None:
        if element is None:
            return None
        of_element = channels.of(element.labels)
        source = source_of(element.value, of_element.index(TIME))
        places = tuple(
            None if axis is None else of_result.index(of_element[axis]) for axis in source.places
        )
        return Operand(operands.setdefault(source.value, len(operands)), places, source.is_flipped)

    aval = result.aval
    return Recurrence(role, aval.shape, aval.dtype, of_result.index(TIME), *map(operand_of, parts))
