"""The sums of `jax.experimental.sparse`, which its primitives hide until they are lowered."""

import importlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend import core

from jaxops._src.core import notes
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings
from jaxops._src.programs.sums.accesses import FLOATS


class SparseProduct(NamedTuple):
    definition: Callable[..., object]
    params: tuple[tuple[str, object], ...]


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
        plan = SparseProduct(definition, tuple(site.params.items()))
        return Match(plan, site.operands)

    def cost(self, plan: SparseProduct, settings: Settings) -> Gain:
        if not settings.reproducible:
            raise LeftAloneError(
                "a sparse product is taken only with reproducible=True; "
                "jaxops.gather_reduce multiplies a sparse matrix by a dense one"
            )
        return Gain("reproducible is set", otherwise="it adds up nothing in this program")

    def emit(
        self, plan: SparseProduct, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        def definition(*operands: Array) -> list[Array]:
            return jax.tree.leaves(plan.definition(*operands, **dict(plan.params)))

        with notes.paused():  # Its gathers and scatters are no sites of the user's.
            expanded = rewrite(jax.make_jaxpr(definition)(*operands))
        return core.jaxpr_as_fun(expanded)(*operands)


RULE = SparseProductRule()
