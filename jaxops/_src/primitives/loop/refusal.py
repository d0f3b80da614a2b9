"""Why a loop has no kernel."""

from jaxops._src.core.graph import Equation


class NoKernelError(Exception):
    """`obstacle` is the equation in the way, if there is one."""

    def __init__(self, reason: str, obstacle: Equation | None = None) -> None:
        super().__init__(reason)
        self.obstacle = obstacle
