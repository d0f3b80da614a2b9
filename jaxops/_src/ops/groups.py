"""`group`, and how ops read one array of row ids: as `Groups`, as a constant, or as it comes."""

import dataclasses
import hashlib
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxops._src.core import validate
from jaxops._src.core.dtypes import check_countable
from jaxops._src.core.groups import Groups, offsets_on_host, order_on_host
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import NO_MESH, axes_of, spec_of
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_promise
from jaxops._src.ops.jit import jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Addressing, Side
from jaxops._src.primitives.rows.ordering import has_few_rows

Ids = Input | Groups

# For as long as a traced program holds them, so that all its ops share one copy.
_constant_orders = weakref.WeakValueDictionary[Any, Array]()


def group(
    ids: Input,
    num_groups: int,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Groups:
    """Finds the stable order of `ids` once, so that no op on them sorts again.

    Lists and NumPy arrays are grouped by NumPy, with no device and nothing to compile.

    Args:
        ids: `[E]`. One outside `[0, num_groups)`, negative included, is padding.
        num_groups: The number of rows that the ids address.
        indices_are_sorted: Promises that the ids do not decrease.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `Groups`, which the segment, index and message ops take in place of the ids.
    """
    caller = validate.make_caller(op := "group", implementation)
    groups = validate.static_size(op, "num_groups", num_groups)
    ids = validate.as_indices(op, "ids", ids)
    validate.check_rank(op, "ids", ids, ["entries"])
    check_countable(op, "ids", ids.size)
    if is_sorted := validate.static_flag(op, "indices_are_sorted", indices_are_sorted):
        ids = check_promise(op, "ids", ids)
    if not isinstance(groups, int) or not (isinstance(ids, np.ndarray) or _is_constant(ids)):
        return _group(ids, groups=groups, is_sorted=is_sorted, caller=caller)
    ids = np.array(ids)  # A data loader may reuse its buffer.
    offsets = offsets_on_host(ids, groups, int(np.count_nonzero(ids < 0)) if is_sorted else 0)
    return Groups(ids, np.diff(offsets), offsets, None if is_sorted else order_on_host(ids, groups))


def _group_layout(ids: Array, *, is_sorted: bool, **_: Any) -> Any:
    whole: Any = jax.P()
    return Groups(spec_of(*axes_of(ids)), whole, whole, None if is_sorted else whole), {}  # type: ignore[arg-type]


@jitted(_group_layout)
def _group(ids: Array, *, groups: int, is_sorted: bool, caller: Caller) -> Groups:
    offsets, order = rows.group_ids(ids, groups, is_sorted, caller)
    return Groups(ids, jnp.diff(offsets), offsets, order)


def _is_constant(ids: Checkable) -> bool:
    """Whether the ids are known while a program is being traced, as when it closes over them."""
    if isinstance(ids, jax.core.Tracer) or (isinstance(ids, Array) and len(ids.devices()) > 1):
        return False
    return isinstance(checkpoint_name(np.int32(0), "jaxops"), jax.core.Tracer)  # which does nothing


def _with_constant_order(side: Side, row_count: int) -> Side:
    ids = np.asarray(side.index[0])
    if side.wrap and (ids < 0).any():
        ids = np.where(ids < 0, ids.astype(np.int64) + row_count, ids)
    digest = hashlib.blake2b(np.ascontiguousarray(ids).data).digest()

    def shared(find: Any) -> Array:
        if (found := _constant_orders.get(key := (find, digest, ids.dtype, row_count))) is None:
            with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(NO_MESH):
                found = _constant_orders[key] = jax.device_put(find(ids, row_count))
        return found

    starts = shared(offsets_on_host) if has_few_rows(row_count, ids.size) else None
    return dataclasses.replace(side, order=shared(order_on_host), starts=starts)


def side_of_ids(
    ids: Checkable, row_count: int, is_sorted: bool = False, wrap: bool = False
) -> Side:
    index: Any = (ids,)
    side = Side(Addressing.SORTED_INDICES if is_sorted else Addressing.INDICES, index, wrap)
    if is_sorted or not isinstance(row_count, int) or ids.size == 0 or not _is_constant(ids):
        return side
    return _with_constant_order(side, row_count)


def side_of_groups(op: str, name: str, groups: Groups, row_count: int | None, what: str) -> Side:
    """`what` says where `row_count` comes from, if one is given."""
    ids, counts, offsets = (
        validate.as_indices(op, f"{name}.{field}", getattr(groups, field))
        for field in ("ids", "counts", "offsets")
    )
    if ids.ndim != 1 or counts.ndim != 1:
        raise ValueError(
            f"{op}: {name} must be the Groups of one list of ids, got ids of shape {ids.shape} and "
            f"counts of shape {counts.shape}. Use jax.vmap for a batch of them."
        )
    why = "as in what jaxops.group returns"
    validate.check_shape(op, f"{name}.offsets", offsets, (counts.size + 1,), why)
    if (order := groups.order) is not None:
        order = validate.as_indices(op, f"{name}.order", order)
        validate.check_shape(op, f"{name}.order", order, ids.shape, why)
    if row_count is not None and row_count != counts.size:
        raise ValueError(f"{op}: {name} has {counts.size} groups, but {what} is {row_count}")
    addressing = Addressing.SORTED_INDICES if order is None else Addressing.INDICES
    known: Any = {"index": (ids,), "order": order, "starts": offsets}
    return Side(addressing, **known)


def as_targets(
    op: str,
    name: str,
    value: Ids,
    row_count: int | None,
    is_sorted: bool,
    what: str = "num_segments",
) -> tuple[Side, int]:
    """Ids of which those out of range are dropped, and their number of rows."""
    is_sorted = validate.static_flag(op, "indices_are_sorted", is_sorted)
    row_count = None if row_count is None else validate.static_size(op, what, row_count)
    if isinstance(value, Groups):
        side = side_of_groups(op, name, value, row_count, what)
        return side, np.shape(value.counts)[0]
    ids = validate.as_indices(op, name, value)
    validate.check_rank(op, name, ids, ["entries"])
    if row_count is None:
        if isinstance(ids, jax.core.Tracer):
            raise ValueError(f"{op}: {what} is needed when {name} is traced, as under jit or vmap")
        row_count = max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0
    ids = check_promise(op, name, ids) if is_sorted else ids
    return side_of_ids(ids, row_count, is_sorted), row_count
