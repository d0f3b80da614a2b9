"""The row-sparse gradients of the lookups."""

import functools

import jax
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.bags import Bags
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.core.validate import Input
from jaxops._src.ops.lookups import Lookup, as_table, plan_embedding, plan_embedding_bag
from jaxops._src.sparse.extraction import pull_back_rows
from jaxops._src.sparse.gradient import RowGradient, check_table


def embedding_grad(
    cotangent: Input,
    table: Input,
    indices: Input,
    *,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: Implementation = None,
) -> RowGradient:
    """The gradient in `table` of `jaxops.embedding` with these arguments, for its `cotangent`."""
    caller, cotangent, table = _check("embedding_grad", cotangent, table, implementation)
    options = {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq}
    return _gradient(
        cotangent, table, plan_embedding(caller, table, indices, **options), op=caller.op
    )


def embedding_bag_grad(
    cotangent: Input,
    table: Input,
    indices: Input | Bags,
    offsets: Input | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Input | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: Implementation = None,
) -> RowGradient:
    """The gradient in `table` of `jaxops.embedding_bag` with these arguments, for its `cotangent`.

    Only the modes "max" and "min" read the table.
    """
    caller, cotangent, table = _check("embedding_bag_grad", cotangent, table, implementation)
    lookup = plan_embedding_bag(
        caller,
        table,
        indices,
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )
    return _gradient(cotangent, table, lookup, op=caller.op)


def _check(
    op: str, cotangent: Input, table: Input, implementation: Implementation
) -> tuple[Caller, Array, Array]:
    caller, table = validate.make_caller(op, implementation), as_table(op, table)
    check_table(op, table)
    return caller, validate.as_data(op, "cotangent", cotangent), table


@functools.partial(jax.jit, static_argnames="op")
def _gradient(cotangent: Array, table: Array, lookup: Lookup, *, op: str) -> RowGradient:
    out, pull_back = jax.vjp(lambda table, _: lookup(table), table, None)
    validate.check_shape(op, "cotangent", cotangent, out.shape, "like the lookup's result")
    if cotangent.dtype.kind == "c":
        raise TypeError(f"{op}: cotangent must be real, got dtype {cotangent.dtype}")
    if (sharding := jax.typeof(out).sharding).mesh.explicit_axes:
        cotangent = jax.sharding.reshard(cotangent, sharding)
    return pull_back_rows(pull_back, vary_together([cotangent, out])[0].astype(out.dtype))[0]
