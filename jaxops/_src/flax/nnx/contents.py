"""How an NNX collection's state says which tables it holds. See `Collection.contents`."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxops._src.flax.collection import Collection, contents_error


class Contents(nnx.Dict[nnx.Param[Any]]):
    """One parameter with no value, whose name describes the tables.

    It is a `Param` so that it stays in a checkpoint of the parameters alone.
    """

    @classmethod
    def of(cls, collection: Collection) -> "Contents":
        description = collection.contents()
        return cls({description: nnx.Param(None, description=description)})

    def __setattr__(self, name: str, value: nnx.Param[Any]) -> None:
        """`nnx.update` adds the keys that a module lacks, and so would accept other tables."""
        for expected in _description_keys(self):
            if _is_description(name) and name != expected:
                raise contents_error(stored=name, expected=expected)
        super().__setattr__(name, value)


def descriptions_in(contents: Mapping[str, object]) -> list[str]:
    """`nnx.merge` places variables by position and ignores their keys, but keeps their metadata."""
    keys = _description_keys(contents)
    values = [contents[key] for key in keys]
    variables = [value for value in values if isinstance(value, nnx.Variable)]
    return keys + [variable.get_metadata("description") for variable in variables]


def _description_keys(contents: Mapping[str, object]) -> list[str]:
    return [key for key in contents if _is_description(key)]


def _is_description(key: str) -> bool:
    """False for the attributes that Flax itself sets on a module, as `nnx.tabulate` does."""
    return not key.isidentifier()
