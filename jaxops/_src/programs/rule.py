"""What a rule of `accelerate` is. docs/design.md shows how to add one."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller

# Plain data that says all about a site. Sites with equal plans share one traced replacement.
Plan = TypeVar("Plan", bound=Hashable)
# Applies all rules to a part of the user's program that a replacement runs as it is.
Rewrite = Callable[[ClosedJaxpr], ClosedJaxpr]


class LeftAloneError(Exception):
    """Says why a site stays as it is. `obstacle` is the equation in the way, if there is one."""

    def __init__(self, reason: str, obstacle: Equation | None = None) -> None:
        super().__init__(reason)
        self.obstacle = obstacle


@dataclasses.dataclass(frozen=True)
class Settings:
    platform: str
    reproducible: bool = False

    def caller(self, op: str, implementation: Implementation = None) -> Caller:
        """For the primitives of a replacement."""
        return Caller(op, implementation)


@dataclasses.dataclass(frozen=True)
class Match(Generic[Plan]):
    plan: Plan
    operands: Sequence[Value]  # that `emit` takes. They may lie before the site's own.


class Gain(NamedTuple):
    reason: str
    added_bytes: int = 0  # an estimate of the temporary memory, beyond the site's own


class Rule(Protocol[Plan]):
    """Only `match` and `cost` may refuse a site, which they do with `LeftAloneError`."""

    def match(self, site: Equation, graph: Graph) -> Match[Plan] | None:
        """What the site computes, on any platform. None if it is no site of this rule.

        `graph` holds the site, and only equations whose results are needed.
        """

    def cost(self, plan: Plan, settings: Settings) -> Gain:
        """Why the replacement is better on this platform."""

    def emit(
        self, plan: Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        """The site's results, with exactly its types."""
