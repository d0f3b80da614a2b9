"""`explain`: what each op of a program runs on, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxops._src.core import flat as jaxprs
from jaxops._src.core import native, notes
from jaxops._src.core.notes import Row
from jaxops._src.core.picking import as_arguments, pick
from jaxops._src.core.primitive import PRIMITIVES
from jaxops._src.core.sharding import is_divided
from jaxops._src.programs.rewriting import Rewriter
from jaxops._src.programs.sites import Settings
from jaxops._src.programs.sorts import count_sorts


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table.

    Attributes:
        rows: Named tuples of strings: `source`, `op`, `shapes`, `form` and `reason`. The form of a
            jaxops op is `"kernel"` or `"XLA form"`. That of a gather, scatter-add or scan is
            `"taken"` or `"left"`, or in a program without `accelerate`, `"would take"` or
            `"left"`. That of a sparse table's gradient may be `"dense"`.
        sorts: How many the program has. One in a loop's body counts once.
        platform: What the report is for, such as `"cuda"`.
    """

    rows: tuple[Row, ...]
    sorts: int
    platform: str

    def __repr__(self) -> str:
        table = [Row(*Row._fields), *self.rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        return "\n".join([*lines, f"Sorts: {self.sorts}. Platform: {self.platform}."])


def _row_of(equation: Any, platform: str, path: list[Any]) -> Row:
    """`path` has the equations from the program's top down to this one."""
    primitive, params = PRIMITIVES[equation.primitive], dict(equation.params)
    avals = [atom.aval for atom in equation.invars]
    operands, caller = params.pop("tree").unflatten(avals), params.pop("caller")
    on_mesh, on_shards = is_divided(avals), primitive.runs_on_shards(caller)
    reason = primitive.why_xla(
        platform, operands, caller, params, is_partitioned=on_mesh and not on_shards
    )
    reason = reason or primitive.why_plain
    # Our outermost call has the user's shapes. What is in it has the lines of its first caller.
    ours = (i for i, own in enumerate(path) if jaxprs.file_of(own).startswith(notes.OWN_FOLDER))
    outer = path[: next(ours, len(path)) + 1]
    source = next(filter(None, map(notes.source_of, reversed(outer))), "")
    arrays = sorted((atom.aval for atom in outer[-1].invars), key=lambda aval: -aval.ndim)[:2]
    is_gradient = any("transpose(" in str(own.source_info.name_stack) for own in path)
    form, remark = notes.XLA if reason else notes.KERNEL, "on each shard" * (on_mesh and on_shards)
    return Row(
        source,
        caller.op + " gradient" * is_gradient,
        notes.shapes_of(arrays),
        form,
        reason or remark,
    )


def _op_rows(jaxpr: Any, platform: str, path: list[Any]) -> Iterator[Row]:
    for equation in jaxpr.eqns:
        for body in jaxprs.bodies_of(equation):
            yield from _op_rows(body, platform, [*path, equation])
        if equation.primitive in PRIMITIVES:
            yield _row_of(equation, platform, [*path, equation])


def _is_traced(value: Any) -> bool:
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMmT"
    return is_numbers or isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Traces `fn(*args, **kwargs)` for the default device, and runs nothing.

    Arrays are traced as under `jit`, and a `jax.ShapeDtypeStruct` may stand for one. All other
    arguments stay as they are.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function, got {type(fn).__name__}")
    arrays, rebuild = pick(as_arguments(fn, args, kwargs), _is_traced)

    def call(arrays: list[Any]) -> list[jax.Array]:
        fn, args, kwargs = own = rebuild(iter(arrays))
        # It may have changed its arguments.
        return pick((fn(*args, **kwargs), own), lambda value: isinstance(value, jax.Array))[0]

    platform = native.default_platform()
    with notes.taking() as taken, jax.disable_jit(False):
        traced = jax.make_jaxpr(call)(arrays)
        if not taken.has_accelerated:
            Rewriter(Settings(platform, reproducible=False), notes.WOULD_TAKE)(traced)
    rows = dict.fromkeys([*taken.rows, *_op_rows(traced, platform, [])])
    return Report(tuple(sorted(rows, key=_place)), count_sorts(traced, platform), platform)


def _place(row: Row) -> tuple[str, int]:
    file, _, line = row.source.rpartition(":")
    return file, int(line or 0)
