"""The sums of `jax.experimental.sparse`, which its primitives hide until they are lowered."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Rule, Settings
from jaxops._src.programs.rules import bag, gather_dot, scatter_add
from jaxops._src.programs.sums import respelling
from jaxops._src.programs.sums.accesses import FLOATS

# These lower to their definitions. The products of the COO and CSR classes call cuSPARSE.
_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general", "bcoo_dot_general_sampled")
_RULES_FOR_SUMS: list[Rule[Any]] = [scatter_add.RULE, bag.RULE, gather_dot.RULE]


class SparseProduct(NamedTuple):
    definition: Callable[..., object]
    params: tuple[tuple[str, object], ...]
    operands: tuple[ShapedArray, ...]
    name: str

    def compute(self, *operands: Array) -> list[Array]:
        return jax.tree.leaves(self.definition(*operands, **dict(self.params)))


class SparseProductRule:
    """It puts the primitive's definition, in gathers and scatter-adds, before the other rules."""

    sites = frozenset(
        {
            *("bcoo_dot_general", "bcoo_spdot_general", "bcoo_dot_general_sampled"),
            *("bcoo_todense", "bcoo_extract", "bcoo_sum_duplicates"),
            *("bcsr_dot_general", "bcsr_todense", "bcsr_extract"),
            *("coo_matvec", "coo_matmat", "coo_todense", "csr_matvec", "csr_matmat", "csr_todense"),
        }
    )

    def match(self, site: Equation, graph: Graph) -> Match[SparseProduct]:
        dtype = site.results[0].aval.dtype
        if dtype not in FLOATS:
            raise LeftAloneError(f"its dtype is {dtype}")
        # Not the primitive's `impl`, which for a product only binds the primitive again.
        module = importlib.import_module(f"jax.experimental.sparse.{site.name.split('_')[0]}")
        if (definition := getattr(module, f"_{site.name}_impl", None)) is None:
            raise LeftAloneError("this version of JAX does not show its definition")
        avals = tuple(operand.aval for operand in site.operands)
        plan = SparseProduct(definition, tuple(site.params.items()), avals, site.name)
        return Match(plan, site.operands)

    def cost(self, plan: SparseProduct, settings: Settings) -> Gain:
        if settings.reproducible:
            return Gain("reproducible is set", otherwise="it adds up nothing in this program")
        if plan.name not in _PRODUCTS:
            raise LeftAloneError("it is taken only with reproducible=True")
        if settings.platform == "cuda" and jax.config.values["jax_bcoo_cusparse_lowering"]:
            raise LeftAloneError("jax_bcoo_cusparse_lowering is set")
        is_half = any(aval.dtype in FLOATS and aval.dtype.itemsize == 2 for aval in plan.operands)
        if (settings.platform, plan.name) == ("cpu", "bcsr_dot_general") and not is_half:
            raise LeftAloneError("on a CPU, JAX has a kernel of its own for it")
        return _gain_of_sum(jax.make_jaxpr(plan.compute)(*plan.operands), settings)

    def emit(
        self, plan: SparseProduct, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        return respelling.rewritten(plan.compute, operands, rewrite)(*operands)


def _gain_of_sum(definition: core.ClosedJaxpr, settings: Settings) -> Gain:
    """Of the last sum in a product's definition, which gives its result."""
    graph = graphs.from_jaxpr(jaxprs.opened(definition)).pruned()
    for equation in reversed(graph.equations):
        for rule in _RULES_FOR_SUMS:
            if equation.name in rule.sites and (match := rule.match(equation, graph)):
                return rule.cost(match.plan, settings)
    raise LeftAloneError("it adds up no gathered rows")


RULE = SparseProductRule()
