"""The loops that no rule may touch, whatever their step does."""

from jaxops._src.core.graph import Equation
from jaxops._src.core.sharding import is_divided
from jaxops._src.programs.rule import LeftAloneError, refuse_unknown_parameters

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
    if is_divided(avals) or any(aval.sharding.mesh.explicit_axes for aval in avals):
        raise LeftAloneError("it is on a mesh; put it in shard_map")
