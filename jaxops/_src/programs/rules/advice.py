"""The scatters that no rule takes. This one only tells `explain` what would help."""

from collections.abc import Sequence
from typing import NoReturn

from jax import Array

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.programs.rule import LeftAloneError, Rewrite, Settings
from jaxops._src.programs.sums.accesses import why_nothing_collides

_FOR_SCATTERS = {
    "scatter-mul": "no kernel multiplies rows that have the same id",
    "scatter": "it overwrites, and adds up nothing; in jaxops.index_update the last equal id wins",
}


class AdviceRule:
    sites = frozenset(_FOR_SCATTERS)

    def match(self, site: Equation, graph: Graph) -> None:
        if is_inexact(site.results[0].aval.dtype):
            raise LeftAloneError(why_nothing_collides(site) or _FOR_SCATTERS[site.name])

    def cost(self, plan: None, settings: Settings) -> NoReturn:
        raise AssertionError("it matches nothing")

    def emit(
        self, plan: None, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> NoReturn:
        raise AssertionError("it matches nothing")


RULE = AdviceRule()
