"""Reads the table of a PyTorch embedding, or those of a `ModuleDict` or `ModuleList` of them."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from jaxops._src.checkpoints.state_dicts import (
    OP,
    Checkpoint,
    Weights,
    check_prefix,
    path_of,
    refuse_unread,
)
from jaxops._src.core import validate

# Any other suffix makes another name, such as weight_ih or weight_decay.
_PARAMETER = r"(weight)((?:_(?:raw|orig|mask|[guv]))*)"


def read_table(state_dict: Mapping[str, object], prefix: str) -> np.ndarray:
    module = Checkpoint(state_dict, _PARAMETER).module(prefix, "weight")
    table = _table_of(module)
    unread = module.unread_keys(["weight"])
    if not prefix:
        unread -= _other_tables(module, unread, table.shape[1])
    refuse_unread(unread)
    return table


def read_tables(
    state_dict: Mapping[str, object], prefix: str, names: Iterable[str]
) -> dict[str, np.ndarray]:
    """The named tables, which must be all that lies under `prefix`."""
    tables, unread = _read(Checkpoint(state_dict, _PARAMETER), prefix, names)
    if not prefix:
        unread.discard("weight")  # a single embedding, which lies beside the collection
    refuse_unread(unread)
    return tables


def find_tables(state_dict: Mapping[str, object], prefix: str) -> dict[str, np.ndarray]:
    """Every table whose key is like `{prefix}{name}.weight`. Other modules are passed over."""
    checkpoint = Checkpoint(state_dict, _PARAMETER)
    start = _start_of_names(checkpoint, prefix)
    names = [name for owner in checkpoint.owners() if (name := _child_name(owner, start))]
    if not names:
        keys = [f"{owner}weight" for owner in checkpoint.owners()]
        raise ValueError(
            f"{OP}: state_dict has no key like '{start}<name>.weight', got {keys!r:.200}"
        )
    tables, unread = _read(checkpoint, prefix, names)
    paths = {path_of(start), *(path_of(start + name) for name in names)}
    refuse_unread(key for key in unread if path_of(key)[:-1] in paths)
    return tables


def _read(
    checkpoint: Checkpoint, prefix: str, names: Iterable[str]
) -> tuple[dict[str, np.ndarray], set[str]]:
    """The named tables, and the keys of the other tensors in the module that holds them."""
    start = _start_of_names(checkpoint, prefix)
    modules = {name: checkpoint.module(f"{start}{name}.", "weight") for name in names}
    tables = {name: _table_of(module) for name, module in modules.items()}
    parents = {module.parent(name): module for name, module in modules.items()}
    present = {key for parent, module in parents.items() for key in module.tensors_under(parent)}
    read = {key for module in modules.values() for key in module.keys_of(["weight"])}
    return tables, present - read


def _other_tables(module: Weights, keys: Iterable[str], width: int) -> set[str]:
    """Without a prefix, such keys are taken for embeddings beside `module`, not for its parts."""
    shapes = {key: module.state_dict[key].shape for key in keys if key.endswith(".weight")}
    return {key for key, shape in shapes.items() if tuple(shape[1:]) == (width,)}


def _table_of(module: Weights) -> np.ndarray:
    table = module.read("weight")
    validate.check_rank(OP, f"{module.owner}weight", table, ["rows", "width"])
    return table


def _start_of_names(checkpoint: Checkpoint, prefix: str) -> str:
    """`prefix` with its dot, unless only keys such as `emb0.weight` fit a prefix such as `emb`."""
    check_prefix(prefix)
    if prefix.endswith(".") or not prefix:
        return prefix
    parent = path_of(prefix)
    is_module = any(path_of(owner)[: len(parent)] == parent for owner in checkpoint.owners())
    return f"{prefix}." if is_module else prefix


def _child_name(owner: str, start: str) -> str | None:
    """`"user"` for the owner `"bags.user."` and the start `"bags."`, with wrappers or without."""
    # The key is first tried as it stands, since a table may be named as a wrapper is.
    if match := re.fullmatch(rf"{re.escape(start)}([^.]+)\.", owner):
        return match[1]
    path = path_of(owner)
    is_child = owner.endswith(".") and path and path[:-1] == path_of(start)
    return path[-1] if is_child else None
