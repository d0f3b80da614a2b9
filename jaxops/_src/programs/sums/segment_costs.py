"""Which maxima and which attention the kernels do better than XLA, in microseconds on an H100.

Both start from the estimate for a sum of the same values.
"""

from typing import NamedTuple

from jaxops._src.programs.rule import LeftAloneError, Settings
from jaxops._src.programs.sums import costs
from jaxops._src.programs.sums.costs import Work

_MARGIN = 1.1
# JAX's gradient of a maximum has two more scatters, which count its ties, and several gathers. With
# them, 2.3M gathered rows of 128 take so many times the estimate for one scatter.
_GRADIENT_IN_XLA = 3.5
_SOFTMAX_KERNELS = 6  # in XLA: two scatters, their fills, and the work between them
_LAUNCH = 3
_PER_ENTRY = 1e-5  # for a pass that reads or writes up to 4 numbers at random
_PER_GATHERED_MB = 0.27


class Times(NamedTuple):
    xla: float
    ours: float

    @property
    def gains(self) -> bool:
        return self.xla >= _MARGIN * self.ours


def extremum_times(work: Work, *, with_gradient: bool) -> Times:
    """Our gradient is a second pass, by the sources, which reads two rows for each entry."""
    xla, ours = costs.times_on_gpu(work)
    xla += _PER_ENTRY * work.entries
    return Times(_GRADIENT_IN_XLA * xla, 2.3 * ours) if with_gradient else Times(xla, ours)


def attention_times(work: Work, heads: int, *, has_keys: bool) -> Times:
    """Of the value alone. Its gradient gains more."""
    xla, ours = costs.times_on_gpu(work)
    xla += _SOFTMAX_KERNELS * (_LAUNCH + _PER_ENTRY * work.entries * max(heads / 4, 1))
    gathered = has_keys * _PER_GATHERED_MB * work.values_bytes / 1e6
    return Times(xla + 2 * gathered, ours + gathered)  # The kernel reads a query once.


def is_by_estimate(work: Work, settings: Settings) -> bool:
    """Or else it is judged as a sum is, for its platform or the settings."""
    return settings.platform == "cuda" and not settings.reproducible


def why_better(work: Work, times: Times, settings: Settings, *, has_sums: bool = True) -> str:
    """With `has_sums`, in its value or its gradient, half precision gains in exactness."""
    if not is_by_estimate(work, settings) or (has_sums and work.dtype.itemsize == 2):
        return costs.gain_of(work, settings).reason
    costs.check_mesh(work)
    estimate = f"an estimated {times.ours:.0f} us with its sort, and {times.xla:.0f} in XLA"
    if not times.gains:
        raise LeftAloneError(f"the kernel would take {estimate}")
    return estimate
