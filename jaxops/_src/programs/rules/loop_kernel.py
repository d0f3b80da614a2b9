"""The rule for a `scan` or `while_loop` that runs whole, as one generated kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxops._src.core.graph import Equation, Graph, bind
from jaxops._src.primitives.loop.reading.program import order_in_memory
from jaxops._src.programs.loops import hoisting, kernel_choice
from jaxops._src.programs.loops.orders import Order, from_memory, to_memory, type_in_memory
from jaxops._src.programs.loops.replicated import run_with_casts_outside
from jaxops._src.programs.loops.sites import check_site
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings


class _Plan(NamedTuple):
    # It takes and gives each array with its axes as memory has them.
    loop: kernel_choice.Candidate
    operand_orders: tuple[Order, ...]
    result_orders: tuple[Order, ...]


class _LoopKernelRule:
    sites = frozenset({"scan", "while"})

    def match(self, site: Equation, graph: Graph) -> Match[_Plan] | None:
        if site.name == "scan" and hoisting.is_one_step(site):
            return None
        check_site(site)
        if site.name == "scan":
            kernel_choice.check_scan(site)
        operand_orders = tuple(order_in_memory(value, graph) for value in site.operands)
        result_orders = tuple(order_in_memory(value, graph) for value in site.results)

        def loop(*operands: Array) -> list[Array]:
            run = run_with_casts_outside if site.name == "scan" else bind
            results = run(site, list(map(from_memory, operands, operand_orders)))
            return list(map(to_memory, results, result_orders))

        types = list(map(type_in_memory, site.operands, operand_orders))
        plan = _Plan(kernel_choice.Candidate(loop, types), operand_orders, result_orders)
        return Match(plan, site.operands)

    def cost(self, plan: _Plan, settings: Settings) -> Gain:
        kernel_choice.check_platform(settings)
        return Gain(kernel_choice.describe_kernel(plan.loop.held, settings))

    def emit(
        self, plan: _Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        arrays = list(map(to_memory, operands, plan.operand_orders))
        results = kernel_choice.run(plan.loop.held, arrays, settings)
        return list(map(from_memory, results, plan.result_orders))


RULE = _LoopKernelRule()
