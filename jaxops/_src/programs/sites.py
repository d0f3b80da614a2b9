"""What the rules of `accelerate` share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxops._src.core.flat import Atom


class LeftAloneError(Exception):
    """Its message says why a site stays as it is."""


@dataclasses.dataclass(frozen=True)
class Settings:
    platform: str
    reproducible: bool


class Replacement(NamedTuple):
    """`function` takes the operands' values, and gives the site's results from one `jit`."""

    function: Callable[..., Sequence[Any]]
    operands: Sequence[Atom]
    reason: str
