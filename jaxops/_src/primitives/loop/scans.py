"""A `scan` with its step as a graph, to be run again with another step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array, lax

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, from_jaxpr


class Scan(NamedTuple):
    equation: Equation
    step: Graph
    constant_count: int
    carry_count: int

    @property
    def first_stack(self) -> int:
        return self.constant_count + self.carry_count

    def run(
        self, step: Callable[[list[Array]], list[Array]], operands: Sequence[Array]
    ) -> list[Array]:
        """With another step, which has the same carries and may have more of all else."""
        constants = operands[: self.constant_count]

        def body(carries: list[Array], rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            results = step([*constants, *carries, *rows])
            return results[: self.carry_count], results[self.carry_count :]

        params = self.equation.params
        last, stacks = lax.scan(
            body,
            list(operands[self.constant_count : self.first_stack]),
            operands[self.first_stack :],
            length=params["length"],
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return last + stacks


def read_scan(scan: Equation) -> Scan:
    step = from_jaxpr(jaxprs.body_of(scan.traced), jaxprs.is_jit)
    return Scan(scan, step, *jaxprs.scan_counts(scan.traced))
