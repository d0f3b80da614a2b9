"""What the NNX and Linen collections share: their tables, and the checks of their inputs."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.checkpoints.state_dicts import Checkpoint, check_prefix, path_of
from jaxops._src.core import validate
from jaxops._src.core.bags import Bags
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, spec_of
from jaxops._src.core.value_checks import check_range, checked
from jaxops._src.flax import joined_bags, tables
from jaxops._src.flax.joined_bags import OP, Stored, Table, by_width
from jaxops._src.ops import lookups
from jaxops._src.ops.jit import jitted

Sizes = Sequence[int] | Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class Collection:
    tables: tuple[Table, ...]
    has_names: bool

    @classmethod
    def of(cls, num_embeddings: Sizes, features: Sizes | int) -> "Collection":
        if not isinstance(num_embeddings, Sequence | Mapping | np.ndarray) or not len(
            num_embeddings
        ):
            raise TypeError(
                f"{OP}: num_embeddings must be a list or a dict with each table's rows, "
                f"got {num_embeddings!r}"
            )
        rows = _by_name(num_embeddings)
        is_one_width = not isinstance(features, Sequence | Mapping | np.ndarray)
        widths = dict.fromkeys(rows, features) if is_one_width else _by_name(features)
        _check_names("features", widths, rows)
        found: list[Table] = []
        for name in sorted(rows):  # so that what is stored does not depend on a dict's order
            size, width = tables.table_shape(f"{OP}[{name!r}]", rows[name], widths[name])
            start = sum(table.rows for table in found if table.width == width)
            found.append(Table(name, size, width, start))
        return cls(tuple(found), isinstance(num_embeddings, Mapping))

    def groups(self) -> dict[str, list[Table]]:
        return by_width(self.tables)

    def store(self, make: Callable[[Table], Any]) -> Stored:
        """`make` gives a table, in any box that Flax put it in."""
        return {
            key: jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *map(make, group))
            for key, group in self.groups().items()
        }

    def load(self, state_dict: Mapping[str, Any], prefix: str, dtype: Any) -> Stored:
        start = _start_of_names(checkpoint := tables.tables_in(state_dict), prefix)

        def read(table: Table) -> Array:
            array = tables.read_table(checkpoint, own := f"{start}{table.name}.")
            return tables.as_parameter("from_torch", f"{own}weight", array, table[1:3], dtype)

        return self.store(read)

    def rows_of(self, stored: Stored, name: int | str) -> Array:
        for table in self.tables:
            if table.name == name:
                return _rows_of(stored[str(table.width)], table=table)
        raise KeyError(f"{OP}: there is no table {name!r}, only {[t.name for t in self.tables]}")

    def checked_inputs(self, inputs: Any, mode: str, dtype: Any) -> Any:
        """One array, or for each table its ids, offsets and weights."""
        if isinstance(inputs, Array | np.ndarray):
            return self._checked_array(inputs)
        if isinstance(inputs, Bags) or not isinstance(inputs, Sequence | Mapping):
            raise TypeError(
                f"{OP}: inputs must be a list or a dict with each table's bags, or one array of "
                f"[..., tables, bag length], got {type(inputs).__name__}"
            )
        given = _by_name(inputs)
        _check_names("inputs", given, [table.name for table in self.tables])

        def check(table: Table) -> Any:
            caller, like = (
                Caller(f"{OP}[{table.name!r}]", None),
                jax.ShapeDtypeStruct(table[1:3], dtype),
            )
            return lookups.plan_embedding_bag(caller, like, given[table.name], mode=mode).arrays

        return [check(table) for table in self.tables]

    def _checked_array(self, inputs: Any) -> Any:
        ids, count = validate.as_indices(OP, "inputs", inputs), len(self.tables)
        if ids.shape[-2:-1] != (count,) or len(self.groups()) > 1 or self.has_names:
            raise ValueError(
                f"{OP}: one array of inputs must be [..., {count}, bag length], for a list of "
                f"tables of one width, got shape {ids.shape} and widths {', '.join(self.groups())}"
            )

        def check(ids: np.ndarray) -> None:
            for i, table in enumerate(self.tables):
                check_range(f"{OP}[{table.name!r}]", "indices", 0, table.rows, ids[..., i, :])

        return checked(check, ids)

    def look_up(self, stored: Stored, inputs: Any, mode: str, caller: Caller) -> Any:
        """`inputs` are checked. The results are arranged as they were."""
        out = joined_bags.look_up(self.tables, stored, inputs, mode, caller)
        is_dict = self.has_names and isinstance(out, list)
        return (
            {table.name: one for table, one in zip(self.tables, out, strict=True)}
            if is_dict
            else out
        )


def _start_of_names(checkpoint: Checkpoint, prefix: str) -> str:
    """`prefix` with its dot, unless only keys such as `emb0.weight` fit a prefix such as `emb`."""
    check_prefix(prefix)
    if prefix.endswith(".") or not prefix:
        return prefix
    paths, own = [*map(path_of, checkpoint.owners())], path_of(prefix)
    return f"{prefix}." if any(path[: len(own)] == own for path in paths) else prefix


def find_tables(state_dict: Mapping[str, Any], prefix: str) -> tuple[Sizes, Sizes, np.dtype]:
    """The rows, widths and dtype of the tables of a `ModuleDict` or a `ModuleList`."""
    start = _start_of_names(checkpoint := tables.tables_in(state_dict), prefix)

    def name_of(owner: str) -> str | None:
        # As it stands if it can, since a table may be named as a wrapper is.
        if match := re.fullmatch(rf"{re.escape(start)}([^.]+)\.", owner):
            return match[1]
        path = path_of(owner)
        return path[-1] if owner.endswith(".") and path and path[:-1] == path_of(start) else None

    names = filter(None, map(name_of, checkpoint.owners()))
    found = {name: tables.read_table(checkpoint, f"{start}{name}.") for name in names}
    if not found:
        keys = [f"{owner}weight" for owner in checkpoint.owners()]
        raise ValueError(
            f"from_torch: state_dict has no key like '{start}<name>.weight', got {keys!r:.200}"
        )
    dtype = jnp.result_type(*found.values())
    if set(found) == set(positions := [str(i) for i in range(len(found))]):
        return [len(found[i]) for i in positions], [found[i].shape[1] for i in positions], dtype
    return {k: len(t) for k, t in found.items()}, {k: t.shape[1] for k, t in found.items()}, dtype


@jitted(lambda stored, **_: (spec_of((), axes_of(stored)[1]), {}))
def _rows_of(stored: Array, *, table: Table) -> Array:
    return stored[table.start : table.start + table.rows]


def _by_name(values: Any) -> dict[Any, Any]:
    return dict(values.items() if isinstance(values, Mapping) else enumerate(values))


def _check_names(name: str, given: Mapping[Any, Any], names: Any) -> None:
    if set(given) != set(names):
        raise ValueError(
            f"{OP}: {name} must have an item for each of {list(names)}, got {list(given)}"
        )
