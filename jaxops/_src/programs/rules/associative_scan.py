"""The rule for a `lax.associative_scan` whose operator composes `h = a * h + b`."""

from collections.abc import Sequence

from jax import Array

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.core.sharding import is_divided
from jaxops._src.primitives.scan.xla_form import FEW_STEPS
from jaxops._src.programs.associative import laws, recurrences, sites
from jaxops._src.programs.associative.axes import MIXES_CHANNELS, TIME, Channels, Labels
from jaxops._src.programs.associative.laws import Role
from jaxops._src.programs.associative.reading import Element, Origin, read_scan
from jaxops._src.programs.associative.recurrences import Operand, Recurrence
from jaxops._src.programs.associative.sources import source_of
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings

_Plan = tuple[Recurrence, ...]  # one for each of the scan's results that is needed
# Without a gradient, the kernel measured 0.7 times XLA's speed at 5 steps, 1.0 at 8 and 1.3 at 16.
_FEWEST_STEPS_ON_CPU = 16


class _AssociativeScanRule:
    sites = frozenset({sites.NAME})

    def match(self, site: Equation, graph: Graph) -> Match[_Plan]:
        _check_types(site)
        first = site.results[0]
        step_count = first.aval.shape[sites.time_axis(first)]
        reading = read_scan(site.results, step_count)
        operands = dict[Value, int]()
        plan = tuple(
            _recurrence(result, origin, labels, reading.channels, operands)
            for result, (origin, labels) in zip(site.results, reading.results, strict=True)
        )
        _check_unshared(reading.intermediates, site, graph)
        return Match(plan, list(operands))

    def cost(self, plan: _Plan, settings: Settings) -> Gain:
        states = [recurrence for recurrence in plan if recurrence.role is Role.STATE]
        if not states:
            raise LeftAloneError("it is only a running product or flag, with no state to scan")
        step_count = states[0].shape[states[0].time_axis]
        if step_count <= FEW_STEPS:
            raise LeftAloneError(f"XLA fuses up to {FEW_STEPS} steps")
        if settings.platform == "cpu" and step_count < _FEWEST_STEPS_ON_CPU:
            raise LeftAloneError(f"on a CPU, XLA is as fast below {_FEWEST_STEPS_ON_CPU} steps")
        return Gain("as linear_scan")

    def emit(
        self, plan: _Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = settings.caller("linear_scan")
        return [recurrences.run(recurrence, operands, caller) for recurrence in plan]


RULE = _AssociativeScanRule()


def _check_types(site: Equation) -> None:
    avals = [result.aval for result in site.results]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise LeftAloneError("its sizes are symbolic")
    if is_divided(avals) or any(aval.sharding.mesh.explicit_axes for aval in avals):
        raise LeftAloneError("it is on a mesh; put it in shard_map")
    if any(aval.size == 0 for aval in avals):
        raise LeftAloneError("it is empty")


def _check_unshared(intermediates: Sequence[Value], site: Equation, graph: Graph) -> None:
    """XLA would still compute the tree for whatever else reads it, beside our kernel."""
    inside = {value.producer for value in (*intermediates, *site.results)}
    is_read = not all(inside.issuperset(graph.users[value]) for value in intermediates)
    if is_read or not set(graph.results).isdisjoint(intermediates):
        raise LeftAloneError(
            "the program also needs its intermediate values; "
            "if that is for a derivative, put accelerate inside grad"
        )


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
