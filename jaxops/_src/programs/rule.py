"""What a rule of `accelerate` is. docs/design.md shows how to add one."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxops._src.core import native, notes
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller

# Plain data that says all about a site. Sites with equal plans share one traced replacement.
Plan = TypeVar("Plan", bound=Hashable)
# Applies all rules to a part of the user's program that a replacement runs as it is.
Rewrite = Callable[[ClosedJaxpr], ClosedJaxpr]

OUT_OF_REACH = "XLA cannot divide a kernel here; put it in shard_map over all axes"


class LeftAloneError(Exception):
    """Says why a site stays as it is. `obstacle` is the equation in the way, if there is one."""

    def __init__(self, reason: str, obstacle: Equation | None = None) -> None:
        super().__init__(reason)
        self.obstacle = obstacle

    @property
    def with_obstacle(self) -> str:
        if self.obstacle is None:
            return str(self)
        source_info = self.obstacle.traced.source_info
        line = notes.library_of(source_info) or notes.source_of(source_info)
        return f"{self} ({self.obstacle.name} at {line})" if line else str(self)


def refuse_unknown_parameters(equation: Equation, known: Collection[str]) -> None:
    """A later JAX may give a primitive a parameter that changes its meaning."""
    for name in equation.params:
        if name not in known:
            raise LeftAloneError(f"{equation.name} has the unknown parameter {name}")


def _is_xla_deterministic() -> bool:
    flag = r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(?!=[fF0])"
    return bool(re.search(flag, os.environ.get("XLA_FLAGS", "")))


@dataclasses.dataclass(frozen=True)
class Settings:
    platform: str
    reproducible: bool = False
    # The site reads the tangents of a custom JVP rule, so JAX may transpose its replacement as is.
    on_tangents: bool = False
    # For `explain`, which asks what would become of the sites that no `accelerate` has seen.
    skips_tagged: bool = False
    # The sizes of the tables that XLA would add to in place: see sums/shared_tables.py.
    shared_sizes: frozenset[int] = frozenset()
    # XLA's own sums repeat bit for bit, so ours must too.
    xla_is_deterministic: bool = dataclasses.field(default_factory=_is_xla_deterministic)

    @property
    def assumes_gpu(self) -> bool:
        return self.platform == "cuda" and native.default_platform() != "cuda"

    def problem(self, *, compiles: bool = False) -> str | None:
        """Why there are no kernels for the platform, or none in this installation."""
        if reason := native.why_no_kernel(self.platform, None):
            return reason
        return None if self.assumes_gpu else native.problem_on(self.platform, compiles=compiles)

    def caller(self, op: str, implementation: Implementation = None) -> Caller:
        """For the primitives of a replacement."""
        return Caller(op, implementation, assumes_gpu=self.assumes_gpu)


@dataclasses.dataclass(frozen=True)
class Match(Generic[Plan]):
    plan: Plan
    operands: Sequence[Value]  # that `emit` takes. They may lie before the site's own.


class Gain(NamedTuple):
    reason: str
    added_bytes: int = 0  # an estimate of the temporary memory, beyond the site's own
    # Why the site counts as left, if in the finished program its replacement binds no primitive.
    otherwise: str = "in this program a kernel would not gain"


class Rule(Protocol[Plan]):
    """Only `match` and `cost` may refuse a site, which they do with `LeftAloneError`."""

    def __hash__(self) -> int:
        """It is part of the key under which a replacement is cached."""

    @property
    def sites(self) -> frozenset[str]:
        """The names of the equations that `match` is asked about, such as "scan"."""

    def match(self, site: Equation, graph: Graph) -> Match[Plan] | None:
        """What the site computes, on any platform. None if it is no site of this rule.

        `graph` holds the site, and only equations whose results are needed.
        """

    def cost(self, plan: Plan, settings: Settings) -> Gain:
        """Why the replacement is better on this platform, which has kernels."""

    def emit(
        self, plan: Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        """The site's results, with exactly its types."""
