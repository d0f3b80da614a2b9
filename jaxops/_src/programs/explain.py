"""`explain`: what each op, loop and sum of a program runs on, and why."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxops._src.core import native, notes
from jaxops._src.core.notes import Row
from jaxops._src.core.picking import as_arguments, pick
from jaxops._src.programs import audit
from jaxops._src.programs.arguments import is_numpy_array
from jaxops._src.programs.report import Report
from jaxops._src.programs.rewriting import for_program, rewrite
from jaxops._src.programs.rule import Settings


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Traces `fn(*args, **kwargs)`, and runs nothing.

    Arrays are traced as under `jit`, and a `jax.ShapeDtypeStruct` may stand for one. All other
    arguments stay as they are. The report is for the default device, or for the `platform` that an
    `accelerate` in `fn` names.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function, got {type(fn).__name__}")
    arrays, rebuild = pick(as_arguments(fn, args, kwargs), _is_traced)

    def call(arrays: list[jax.Array]) -> list[jax.Array]:
        fn, args, kwargs = rebuild(iter(arrays))
        result = fn(*args, **kwargs)
        # It may have changed its arguments.
        return pick((result, fn, args, kwargs), lambda leaf: isinstance(leaf, jax.Array))[0]

    with notes.taking() as taken, jax.disable_jit(False):
        traced = jax.jit(call).trace(arrays)
        platform = taken.platform or native.default_platform()
        rows = list(taken.rows)
        # The same program, as if all of it were under `accelerate`.
        settings = for_program(Settings(platform, skips_tagged=True), traced.jaxpr)
        wrapped = rewrite(traced.jaxpr, settings)

    paths = audit.live_paths(traced.jaxpr)
    wrapped_paths = audit.live_paths(wrapped)
    sites = audit.site_rows(paths, taken.decisions)
    for site, row in audit.site_rows(wrapped_paths, taken.decisions).items():
        sites.setdefault(site, _as_prospect(row))
    rows += sites.values()
    rows += audit.unentered_rows(wrapped_paths)
    rows += audit.op_rows(paths, platform)
    return Report(tuple(sorted(_merged(rows), key=_place)), platform, traced)


def _is_traced(leaf: object) -> bool:
    return is_numpy_array(leaf) or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _as_prospect(row: Row) -> Row:
    """For a site outside `accelerate`."""
    prospect = row._replace(form=notes.WOULD_TAKE if row.form == notes.TAKEN else notes.LEFT)
    vars(prospect).update(vars(row))
    return prospect


def _merged(rows: Iterable[Row]) -> list[Row]:
    """Equal rows become one, which counts them."""
    first = dict[tuple[Row, str], Row]()
    for row in rows:
        kept = first.setdefault((row, row.library), row)
        if kept is not row:
            kept.sites += 1
    return list(first.values())


def _place(row: Row) -> tuple[str, int]:
    file, _, line = row.source.rpartition(":")
    return file, int(line or 0)
