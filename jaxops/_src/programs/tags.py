"""While `explain` traces, each site carries a tag that leads to what was decided for it.

A tag is a scope in the equation's name stack. JAX hands that on to all that it derives from the
equation, so the final program shows what became of the site.
"""

import re
from typing import NamedTuple

from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from jaxops._src.core import notes
from jaxops._src.core.graph import Equation
from jaxops._src.programs.rule import Gain, LeftAloneError

_PREFIX = "jaxops_site_"
_TAG = re.compile(rf"{_PREFIX}(\d+)")


class Decision(NamedTuple):
    site: Equation
    verdict: Gain | LeftAloneError
    platform: str


def tagged(site: Equation, verdict: Gain | LeftAloneError, platform: str) -> SourceInfo:
    """The site's source, with a new tag."""
    taken = notes.current()
    assert taken is not None
    source_info = site.traced.source_info
    name_stack = source_info.name_stack.extend(f"{_PREFIX}{len(taken.decisions)}")
    taken.decisions.append(Decision(site, verdict, platform))
    return source_info.replace(name_stack=name_stack)


def tag_of(equation: JaxprEqn) -> int | None:
    """The place of its decision in the notes. Under nested `accelerate`s, of the last decision."""
    found = _TAG.findall(str(equation.source_info.name_stack))
    return int(found[-1]) if found else None


def has_tag(equation: JaxprEqn) -> bool:
    return tag_of(equation) is not None
