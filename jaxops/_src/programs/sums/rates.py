"""Rough speeds of dense work, for the rules that trade a matrix product for reading rows.

They are the data sheets' figures for an H100 and for two cores of an AMD EPYC, less about a third.
"""

from typing import NamedTuple

import numpy as np

from jaxops._src.programs.rule import Gain, LeftAloneError, Settings

_MARGIN = 1.2


class Rates(NamedTuple):
    bytes_per_us: float
    flops_per_us: float
    overhead_us: float  # of the small kernels that a replacement adds, and its sort


def rates_for(settings: Settings, dtype: np.dtype) -> Rates:
    if settings.platform == "cpu":
        return Rates(1e4, 1e5, 100)
    flops = {2: 6.5e8, 4: 3.3e8, 8: 4.5e7}[dtype.itemsize]
    return Rates(2.3e6, flops, 40)


def gain_from(what: str, xla_us: float, ours_us: float) -> Gain:
    """Of a value with its gradient."""
    estimate = f"an estimated {ours_us:.0f} us with its gradient, and {xla_us:.0f} as it stands"
    if xla_us < _MARGIN * ours_us:
        raise LeftAloneError(f"{what} it would take {estimate}")
    return Gain(f"{what}: {estimate}", otherwise=f"it runs {what}, with no kernel of ours")
