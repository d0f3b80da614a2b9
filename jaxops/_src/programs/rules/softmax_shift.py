"""The maximum of a softmax over segments, where no kernel gains: XLA's, without a derivative.

JAX's derivative counts the ties with two more scatters, and comes to zero.
"""

from collections.abc import Sequence

from jax import Array, lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums.shifts import is_only_a_shift

_Parameters = tuple[tuple[str, object], ...]


class SoftmaxShiftRule:
    sites = frozenset({"scatter-max"})

    def match(self, site: Equation, graph: Graph) -> Match[_Parameters] | None:
        (result,) = site.results
        if not is_inexact(result.aval.dtype) or not is_only_a_shift(result, graph):
            return None
        return Match(tuple(site.params.items()), site.operands)

    def cost(self, plan: _Parameters, settings: Settings) -> Gain:
        reason = "it only shifts a softmax, so it needs no derivative, and no kernel would gain"
        return Gain(reason, otherwise=reason)

    def emit(
        self, plan: _Parameters, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        return [lax.scatter_max_p.bind(*lax.stop_gradient(operands), **dict(plan))]


RULE = SoftmaxShiftRule()
