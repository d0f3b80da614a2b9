"""Loop kernels: a `scan` or `while_loop` whose examples do not mix, compiled to one CUDA kernel."""

from jaxops._src.primitives.loop.held import HeldLoop, traced
from jaxops._src.primitives.loop.plan import Plan, forced_team
from jaxops._src.primitives.loop.refusal import NoKernelError
from jaxops._src.primitives.loop.rounds import Rounds
from jaxops._src.primitives.loop.rules import WHY_NOT_ON_CPU, run_held

__all__ = [
    "WHY_NOT_ON_CPU",
    "HeldLoop",
    "NoKernelError",
    "Plan",
    "Rounds",
    "forced_team",
    "run_held",
    "traced",
]
