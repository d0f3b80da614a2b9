"""Maxima and minima of rows. Given which entry won each element, they are a masked sum."""

import dataclasses
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import INT32_MAX
from jaxops._src.core.primitive import Caller, register_dce_rule
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.rows.entries import Entries, MapOperands, Operation
from jaxops._src.primitives.rows.flatten import Shape, count_entries
from jaxops._src.primitives.rows.map_and_dot import map_rows, sum_rows
from jaxops._src.primitives.rows.map_base import RowMap
from jaxops._src.primitives.rows.meshes import explicit


def extremum_rows(
    x: Array,
    entries: Entries,
    shape: Shape,
    caller: Caller,
    *,
    is_min: bool,
    fill: Array | None = None,
    strict: bool = False,
) -> Array:
    """NaN beats every number, and of equal entries the first wins."""
    return _extremum(
        MapOperands(x, entries, fill=fill),
        caller=caller,
        shape=shape,
        operation=Operation.MIN if is_min else Operation.MAX,
        strict=strict,
        keep_winners=False,
    )[0]


class _Extremum(RowMap):
    """With `keep_winners` there is a second result: each element's winning entry, or -1."""

    name = "jaxops_extremum_rows"

    def on_shards(
        self, operands: MapOperands, split: Split, *, caller: Caller, **params: Any
    ) -> OnShards:
        def run(operands: MapOperands, **params: Any) -> list[Array]:
            primitive = map_rows if params["operation"] is Operation.SUM else self
            return primitive(operands, caller=caller, **params)

        return explicit.map_on_shards(run, operands, split, **params)

    def jvp(
        self, operands: MapOperands, tangents: MapOperands, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        if tangents.x is None:
            return self(operands, **params), []
        entries, caller, shape = operands.entries, params["caller"], params["shape"]
        count = count_entries(entries, operands.x.shape, shape)
        if isinstance(count, int) and count > INT32_MAX:
            raise ValueError(
                f"{caller.op}: a maximum or minimum can be differentiated over at most "
                f"{INT32_MAX} entries, got {count}"
            )
        out, winners = self(operands, **{**params, "keep_winners": True})
        masked = entries._replace(target=dataclasses.replace(entries.target, winners=winners))
        results = [out, winners] if params["keep_winners"] else [out]
        return results, [sum_rows(tangents.x, masked, shape, caller)]


def _drop_unused_winners(equation: JaxprEqn, used: list[bool]) -> JaxprEqn:
    """As in the first pass of `jax.checkpoint`."""
    if used != [True, False]:
        return equation
    params = {**equation.params, "keep_winners": False}
    return equation.replace(outvars=equation.outvars[:1], params=params)


_extremum = _Extremum()
register_dce_rule(_extremum, _drop_unused_winners)
