"""What `explain` is told while it traces: the choices that leave no mark in a jaxpr."""

import contextlib
import dataclasses
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

KERNEL, XLA, TAKEN, LEFT, WOULD_TAKE, DENSE = (
    "kernel",
    "XLA form",
    "taken",
    "left",
    "would take",
    "dense",
)
OWN_FOLDER, JAX_FOLDER = (
    f"{Path(file).parents[up]}/" for file, up in [(__file__, 2), (jax.__file__, 0)]
)


class Row(NamedTuple):
    source: str
    op: str
    shapes: str
    form: str
    reason: str


@dataclasses.dataclass(eq=False)
class Notes:
    rows: list[Row] = dataclasses.field(default_factory=list)
    has_accelerated: bool = False


# It is part of JAX's cache keys, so that jitted functions are traced again.
_current = jax.make_user_context(default_value=None)


def current() -> Notes | None:
    return _current.value


@contextlib.contextmanager
def taking() -> Iterator[Notes]:
    with _current(notes := Notes()):
        yield notes


def is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith(
        (OWN_FOLDER, JAX_FOLDER, sysconfig.get_path("stdlib"), "<frozen")
    )


def source_of(equation: Any = None) -> str:
    """The user's innermost line that led to an equation, or to this call. It may be empty."""
    if equation is None:
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    else:
        known = equation.source_info.traceback
        frames = [(frame.file_name, frame.line_num) for frame in (known.frames if known else ())]
    return next((f"{Path(file).name}:{line}" for file, line in frames if not is_library(file)), "")


def shapes_of(arrays: Iterable[Any]) -> str:
    return " ".join(f"{array.dtype}[{','.join(map(str, array.shape))}]" for array in arrays)


def add(op: str, arrays: Iterable[Any], form: str, reason: str, equation: Any = None) -> None:
    if (notes := current()) is not None:
        source = source_of(equation) or source_of()
        notes.rows.append(Row(source, op, shapes_of(arrays), form, reason))
