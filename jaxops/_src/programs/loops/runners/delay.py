"""A carry that only holds a value of the step before, as `next_value` does in GAE."""

from collections.abc import Sequence

from jax import Array, lax

from jaxops._src.programs.loops.hoisting import with_dtype_of
from jaxops._src.programs.loops.runners.runner import Runner, Steps


def delayed(first: Array, following: Array, *, is_reversed: bool) -> Array:
    """A carry at each step, from its next value at each step."""
    if is_reversed:
        return lax.concatenate([following[1:], first[None]], 0)
    return lax.concatenate([first[None], following[:-1]], 0)


class DelayRunner(Runner):
    description = "a shift"

    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        (first,) = carries
        is_reversed = self.part.loop.is_reversed
        following = with_dtype_of(self.part.next[0], steps.stack(self.part.next[0]))
        last = following[0 if is_reversed else -1]
        return [last], [delayed(first, following, is_reversed=is_reversed) for _ in self.gives]
