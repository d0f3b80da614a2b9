"""The rule for a `scan` of many channels, whose terms are larger than what they are built from.

Mamba expands its inputs by the state's size, and RG-LRU widens them to float32. `linear_scan` would
read those terms from memory. A loop kernel takes in the work that builds them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.primitives.loop.reading.program import order_in_memory
from jaxops._src.programs.associative.neighbours import Use, read_neighbours
from jaxops._src.programs.loops import kernel_choice
from jaxops._src.programs.loops.loop import Loop, read_loop
from jaxops._src.programs.loops.orders import Order, from_memory, to_memory
from jaxops._src.programs.loops.runners.runner import bytes_of
from jaxops._src.programs.loops.sites import check_site
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings


class _Plan(NamedTuple):
    loop: kernel_choice.Candidate
    result_orders: tuple[Order, ...]


class _WideScanRule:
    sites = frozenset({"scan"})

    def match(self, site: Equation, graph: Graph) -> Match[_Plan] | None:
        check_site(site)
        constant_count, count = jaxprs.scan_counts(site.traced)
        fixed, steps = site.operands[: constant_count + count], site.params["length"]
        terms = [Use(stack, 0) for stack in site.operands[len(fixed) :]]
        if count != 1 or not terms:
            return None
        neighbours = read_neighbours(terms, [], steps * fixed[-1].aval.size)
        if not kernel_choice.is_wide(bytes_of(fixed[-1:]), steps, neighbours):
            return None
        if not _is_plain(read_loop(site, graph)):
            return None
        kernel_choice.check_scan(site)
        orders = tuple(order_in_memory(value, graph) for value in site.results)

        def with_terms(*operands: Array) -> list[Array]:
            def step(
                carries: list[Array], known: dict[Use, Array], _: list[Array]
            ) -> tuple[list[Array], list[Array]]:
                rows = [lax.squeeze(neighbours.evaluate(use, known, 1), [0]) for use in terms]
                results = body(*operands[:constant_count], *carries, *rows)
                return results[:count], results[count:]

            last, outputs = neighbours.scan(
                step,
                list(operands[constant_count : len(fixed)]),
                operands[len(fixed) :],
                [],
                steps=steps,
                reverse=site.params["reverse"],
            )
            return list(map(to_memory, last + outputs, orders))

        body = jaxpr_as_fun(jaxprs.closed_body_of(site.traced))
        operands = [*fixed, *(use.value for use in neighbours.leaves)]
        loop = kernel_choice.Candidate(with_terms, [value.aval for value in operands])
        return Match(_Plan(loop, orders), operands)

    def cost(self, plan: _Plan, settings: Settings) -> Gain:
        kernel_choice.check_platform(settings)
        description = kernel_choice.describe_kernel(plan.loop.held, settings)
        if not kernel_choice.takes_both_passes(plan.loop.held, settings):
            raise LeftAloneError("its gradient would not fit a loop kernel")
        return Gain(description)

    def emit(
        self, plan: _Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        results = kernel_choice.run(plan.loop.held, operands, settings)
        return list(map(from_memory, results, plan.result_orders))


RULE = _WideScanRule()


def _is_plain(loop: Loop) -> bool:
    """Without weights, which other engines serve, and with nothing that a gradient could refuse."""
    if not all(is_inexact(aval.dtype) for aval in loop.result_types):
        return False
    if not {*jaxprs.CUSTOM_CALLS, "while"}.isdisjoint(map(jaxprs.kind_of, jaxprs.walk(loop.scan))):
        return False
    products = (one for one in loop.step.equations if one.name == "dot_general")
    return all(loop.per_step.issuperset(product.operands) for product in products)
