"""Finds the ends of associative scans, which leave no primitive of their own.

Each level of JAX's recursion ends by interleaving the even and the odd steps of every element, as
`pad(concatenate(first, evens)) + pad(odds)`. This only proposes sites, and proves nothing.
"""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.programs.associative.neighbours import Use, contraction_of

NAME = "associative_scan"
_JOINS = frozenset({"add", "or"})  # The second is for booleans.
# What `vmap` and `shard_map` put between the equations that they transform.
_LAYOUTS = frozenset({"transpose", "broadcast_in_dim", "pvary"})

_SITES = weakref.WeakKeyDictionary[Graph, dict[Equation, Equation]]()


class _Interleave(NamedTuple):
    join: Equation
    odds: Value


def site_at(equation: Equation, graph: Graph) -> Equation:
    """For the last equation of a scan or of its contraction, the site. Any other is itself."""
    if graph not in _SITES:
        _SITES[graph] = dict(_with_contraction(site, graph) for site in sites_in(graph).values())
    return _SITES[graph].get(equation, equation)


def chain_of(site: Equation, graph: Graph) -> list[Use]:
    """From the scan's first result to the site's."""
    states = Use(site.operands[0], time_axis(site.operands[0]))
    is_fixed = all(isinstance(size, int) for size in states.value.aval.shape)
    return contraction_of(states, graph) if is_fixed and len(site.operands) == 1 else [states]


def _with_contraction(site: Equation, graph: Graph) -> tuple[Equation, Equation]:
    """The equation at which the site ends, and the site."""
    if (chain := chain_of(site, graph))[1:]:
        site.results = [chain[-1].value]
    assert site.results[-1].producer is not None
    return site.results[-1].producer, site


def sites_in(graph: Graph) -> dict[Equation, Equation]:
    """By the last equation of each scan. A site has the scan's results for operands too."""
    levels = list(_levels(graph))
    inner = {interleave.odds for level in levels for interleave in level}
    sites = {}
    for level in levels:
        results = [interleave.join.results[0] for interleave in level]
        if inner.isdisjoint(results):
            last = level[-1].join
            sites[last] = Equation(last.traced, results, results)
            sites[last].name = NAME
    return sites


def time_axis(result: Value) -> int:
    """Of one of a site's results."""
    assert result.producer is not None
    value = result.producer.operands[0]
    axes = list(range(value.aval.ndim))  # of the result, for each axis of `value`
    while (producer := value.producer) and producer.name in _LAYOUTS:
        if producer.name == "transpose":
            order = list(producer.params["permutation"])
            axes = [axes[order.index(axis)] for axis in range(len(axes))]
        elif producer.name == "broadcast_in_dim":
            axes = [axes[axis] for axis in producer.params["broadcast_dimensions"]]
        value = producer.operands[0]
    assert producer is not None
    return axes[_spread_axes(producer)[0]]


def _levels(graph: Graph) -> Iterator[list[_Interleave]]:
    """The runs of interleaves. Nothing reads one of a run before the run's end."""
    level = list[_Interleave]()
    for equation in graph.equations:
        interleave = _as_interleave(equation)
        if level:
            is_part = interleave or equation.name == "pad" or equation.name in _LAYOUTS
            if not is_part or any(
                earlier.join.results[0] in equation.operands for earlier in level
            ):
                yield level
                level = []
        if interleave:
            level.append(interleave)
    if level:
        yield level


def _as_interleave(equation: Equation) -> _Interleave | None:
    if equation.name not in _JOINS:
        return None
    halves = []
    for operand in equation.operands:
        pad = _before_layouts(operand).producer
        if pad is None or pad.name != "pad" or len(_spread_axes(pad)) != 1:
            return None
        halves.append(_before_layouts(pad.operands[0]))
    evens, odds = halves
    if evens.producer is None or evens.producer.name != "concatenate":
        return None
    first = _before_layouts(evens.producer.operands[0]).producer
    return _Interleave(equation, odds) if first and first.name == "slice" else None


def _spread_axes(pad: Equation) -> list[int]:
    return [axis for axis, (*_, gap) in enumerate(pad.params["padding_config"]) if gap == 1]


def _before_layouts(value: Value) -> Value:
    while value.producer and value.producer.name in _LAYOUTS:
        value = value.producer.operands[0]
    return value
