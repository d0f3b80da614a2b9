"""What `explain` is told while it traces, and how it names a place in a program."""

import contextlib
import dataclasses
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

# The forms of one of our ops, of a site of `accelerate`, and of a sparse table's gradient.
KERNEL = "kernel"
XLA = "XLA form"
TAKEN = "taken"
WOULD_TAKE = "would take"
LEFT = "left"
DENSE = "dense"

OWN_FOLDER = f"{Path(__file__).parents[2]}/"
JAX_FOLDER = f"{Path(jax.__file__).parent}/"
_NEVER_SHOWN = (OWN_FOLDER, JAX_FOLDER, "<frozen")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Columns(NamedTuple):
    source: str
    op: str
    shapes: str
    form: str
    reason: str


class Row(_Columns):
    """It unpacks and compares as its five strings. `Report` describes the other attributes."""

    library: str = ""
    sites: int = 1
    memory: int = 0


class Frame(Protocol):
    file_name: str
    function_name: str
    line_num: int


@dataclasses.dataclass(eq=False)
class Notes:
    rows: list[Row] = dataclasses.field(default_factory=list)  # of what leaves no mark in a jaxpr
    decisions: list[Any] = dataclasses.field(default_factory=list)  # see programs/tags.py
    platform: str | None = None  # that an `accelerate` was given


# It is part of JAX's cache keys, so that jitted functions are traced again.
_current = jax.make_user_context(default_value=None)


def current() -> Notes | None:
    return _current.value


@contextlib.contextmanager
def taking() -> Iterator[Notes]:
    with _current(notes := Notes()):
        yield notes


def paused() -> contextlib.AbstractContextManager[None]:
    return _current(None)


def is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith((*_NEVER_SHOWN, _STANDARD_LIBRARY))


def frames_of(source_info: SourceInfo) -> Sequence[Frame]:
    """Those that JAX recorded, from the innermost."""
    return source_info.traceback.frames if source_info.traceback else ()


def source_of(source_info: SourceInfo | None = None) -> str:
    """The user's innermost line that led to an equation, or to this call. It may be empty."""
    for frame in frames_of(source_info or source_info_util.current()):
        if not is_library(frame.file_name):
            return f"{Path(frame.file_name).name}:{frame.line_num}"
    return ""


def library_of(source_info: SourceInfo) -> str:
    """The innermost line of a library between JAX and the user's, as `flax/linen/linear.py:9`."""
    for frame in frames_of(source_info):
        file = frame.file_name
        if not is_library(file):
            break
        if "-packages/" in file and not file.startswith(_NEVER_SHOWN):
            return f"{file.rpartition('-packages/')[2]}:{frame.line_num}"
    return ""


def shapes_of(arrays: Iterable[Any]) -> str:
    return " ".join(f"{array.dtype}[{','.join(map(str, array.shape))}]" for array in arrays)


def row_at(source_info: SourceInfo, op: str, shapes: str, form: str, reason: str) -> Row:
    row = Row(source_of(source_info), op, shapes, form, reason)
    row.library = library_of(source_info)
    return row


def add(
    op: str, arrays: Iterable[Any], form: str, reason: str, equation: JaxprEqn | None = None
) -> None:
    """At the equation's line if it has one of the user's, and else at that of this call."""
    if (notes := current()) is None:
        return
    if equation is not None and source_of(equation.source_info):
        source_info = equation.source_info
    else:
        source_info = source_info_util.current()
    notes.rows.append(row_at(source_info, op, shapes_of(arrays), form, reason))
