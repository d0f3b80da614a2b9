"""The tables of an NNX or Linen collection: their options, and where their rows are stored."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._src.core import validate
from jaxops._src.core.sharding import axes_of, spec_of
from jaxops._src.flax import tables
from jaxops._src.flax.joined_bags import OP, Name, Stored, Table
from jaxops._src.ops import reduction
from jaxops._src.ops.jit import jitted

Item = TypeVar("Item")
ByName = Sequence[Item] | Mapping[Any, Item]  # A list's names are 0, 1, ...
Sizes = ByName[int]
Modes = str | ByName[str]
Paddings = int | None | ByName[int | None]
FeaturesOf = ByName[Sequence[Name]]

CONTENTS = "contents"  # the parameter under which `Collection.contents` is stored


@dataclasses.dataclass(frozen=True)
class Collection:
    tables: tuple[Table, ...]
    has_names: bool

    @classmethod
    def of(
        cls,
        num_embeddings: Sizes,
        features: Sizes | int,
        features_of: FeaturesOf | None,
        padding_idx: Paddings,
    ) -> "Collection":
        if not is_list_or_dict(num_embeddings) or not len(num_embeddings):
            raise TypeError(
                f"{OP}: num_embeddings must be a list or a dict with each table's rows, "
                f"got {num_embeddings!r}"
            )
        sizes = by_name("num_embeddings", num_embeddings)
        names = sorted(sizes)  # so that what is stored does not depend on a dict's order
        widths = _for_each_table("features", features, names)
        paddings = _for_each_table("padding_idx", padding_idx, names, may_omit=True)
        feature_names = _feature_names(features_of, names)
        found = []
        rows_of_width: Counter[int] = Counter()
        for name in names:
            op = f"{OP}[{name!r}]"
            rows, width = tables.table_shape(op, sizes[name], widths[name])
            padding = tables.padding_row(op, paddings.get(name), rows)
            start = rows_of_width[width]
            found.append(Table(name, rows, width, start, padding, feature_names.get(name, ())))
            rows_of_width[width] += rows
        return cls(tuple(found), isinstance(num_embeddings, Mapping))

    def modes(self, mode: Modes) -> dict[Name, str]:
        """Each table's, checked."""
        names = [table.name for table in self.tables]
        if not is_list_or_dict(mode):
            validate.check_choice(OP, "mode", mode, reduction.MODES)
        modes = _for_each_table("mode", mode, names)
        for name in names:
            validate.check_choice(f"{OP}[{name!r}]", "mode", modes[name], reduction.MODES)
        return modes

    def groups(self) -> dict[str, list[Table]]:
        """The tables that lie in each stored array."""
        groups: dict[str, list[Table]] = {}
        for table in self.tables:
            groups.setdefault(table.key, []).append(table)
        return groups

    def store(self, make: Callable[[Table], Array]) -> Stored:
        """`make` gives a table, in any box that Flax put it in."""
        return {
            key: jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *map(make, group))
            for key, group in self.groups().items()
        }

    def rows_of(self, stored: Stored, name: Name) -> Array:
        for table in self.tables:
            if table.name == name:
                return _rows_of(stored[table.key], table=table)
        names = [table.name for table in self.tables]
        raise KeyError(f"{OP}: there is no table {name!r}, only {names}")

    def contents(self) -> str:
        """Such as `"item=10x4,user=5x4"`.

        The stored arrays do not show where one table ends and the next begins. So the parameters
        hold this as a key, with `None` for its value: checkpoint libraries compare keys, while
        gradients, optimizers and compiled programs see only arrays.
        """
        return ",".join(f"{table.name}={table.rows}x{table.width}" for table in self.tables)

    def stores_contents(self, store_contents: bool | None) -> bool:
        if store_contents is None:
            return self.has_names
        return validate.static_flag(OP, "store_contents", store_contents)

    def check_contents(self, descriptions: Iterable[str]) -> None:
        """Parameters that were saved without their contents have no description, and pass."""
        for description in descriptions:
            if description != self.contents():
                raise contents_error(stored=description, expected=self.contents())

    def torch_names(self) -> list[str]:
        return [str(table.name) for table in self.tables]

    def load(self, arrays: Mapping[str, np.ndarray], dtype: DTypeLike) -> Stored:
        """`arrays` has a table for each of `torch_names`."""

        def copy(table: Table) -> Array:
            array = arrays[str(table.name)]
            label = f"{table.name}.weight"
            return tables.as_parameter("from_torch", label, array, table.shape, dtype)

        return self.store(copy)


def contents_error(*, stored: str, expected: str) -> ValueError:
    return ValueError(
        f"{OP}: the parameters were saved from the tables {stored}, but this module has "
        f"{expected}. Restore them into a collection of the saved names and sizes, and copy "
        "each one's table(name) from there."
    )


def sizes_of(arrays: Mapping[str, np.ndarray]) -> tuple[Sizes, Sizes]:
    """The tables' rows and widths: lists if they are named "0", "1" and so on, or else dicts."""
    rows = {name: array.shape[0] for name, array in arrays.items()}
    widths = {name: array.shape[1] for name, array in arrays.items()}
    positions = [str(position) for position in range(len(arrays))]
    if set(arrays) != set(positions):
        return rows, widths
    return [rows[name] for name in positions], [widths[name] for name in positions]


def is_list_or_dict(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence | Mapping) and not isinstance(value, str)


def by_name(argument: str, values: Any) -> dict[Name, Any]:
    if not is_list_or_dict(values):
        raise TypeError(f"{OP}: {argument} must be a list or a dict, got {type(values).__name__}")
    return dict(values.items() if isinstance(values, Mapping) else enumerate(values))


def items_for(
    argument: str, values: object, names: Sequence[Name], *, may_omit: bool = False
) -> dict[Name, Any]:
    """A list or a dict with an item for each name. With `may_omit`, a dict may lack some."""
    items = by_name(argument, values)
    if may_omit and isinstance(values, Mapping):
        if unknown := [name for name in items if name not in names]:
            raise ValueError(f"{OP}: {argument} names {unknown}, but there are only {list(names)}")
    elif set(items) != set(names):
        raise ValueError(
            f"{OP}: {argument} must have an item for each of {list(names)}, got {list(items)}"
        )
    return items


def _for_each_table(
    argument: str, value: object, names: Sequence[Name], *, may_omit: bool = False
) -> dict[Name, Any]:
    if is_list_or_dict(value):
        return items_for(argument, value, names, may_omit=may_omit)
    return dict.fromkeys(names, value)


def _feature_names(
    features_of: FeaturesOf | None, names: Sequence[Name]
) -> dict[Name, tuple[Name, ...]]:
    """For the tables that `features_of` names."""
    if features_of is None:
        return {}
    given = items_for("features_of", features_of, names, may_omit=True)
    for name, features in given.items():
        is_list = isinstance(features, list | tuple | range) and len(features) > 0
        if not is_list or not all(isinstance(feature, Name) for feature in features):
            raise TypeError(
                f"{OP}: features_of[{name!r}] must be a list of one or more names of features, "
                f"got {features!r}"
            )
    counts = Counter(feature for name in names for feature in given.get(name, [name]))
    if repeated := [feature for feature, count in counts.items() if count > 1]:
        raise ValueError(
            f"{OP}: features_of must give each feature one table, but {repeated} occur more than "
            "once. A table that it leaves out has a feature of its own name."
        )
    return {name: tuple(features) for name, features in given.items()}


@jitted(lambda stored, **_: (spec_of((), axes_of(stored)[1]), {}))
def _rows_of(stored: Array, *, table: Table) -> Array:
    return stored[table.start : table.start + table.rows]
