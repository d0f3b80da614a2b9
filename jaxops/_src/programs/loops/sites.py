"""The loops that no rule may touch, whatever their step does."""

from collections.abc import Sequence

from jax.core import ShapedArray

from jaxops._src.core import auto_axes
from jaxops._src.core.graph import Equation
from jaxops._src.programs.rule import OUT_OF_REACH, LeftAloneError, refuse_unknown_parameters

# In any version of JAX.
_PARAMETERS = {
    "scan": {"jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out"},
    "while": {"cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"},
}


def check_site(loop: Equation) -> None:
    avals = [value.aval for value in (*loop.operands, *loop.results)]
    refuse_unknown_parameters(loop, _PARAMETERS[loop.name])
    if loop.traced.effects:
        raise LeftAloneError("its step has effects")
    sizes = [loop.params.get("length", 0), *(size for aval in avals for size in aval.shape)]
    if not all(isinstance(size, int) for size in sizes):
        raise LeftAloneError("its sizes are symbolic")
    check_mesh(avals)


def check_mesh(avals: Sequence[ShapedArray]) -> None:
    if auto_axes.is_out_of_reach(avals):
        raise LeftAloneError(OUT_OF_REACH)
