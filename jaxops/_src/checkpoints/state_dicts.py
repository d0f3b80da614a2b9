"""Finds a module's weights in a PyTorch checkpoint, however it was wrapped and reparametrized."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxops._src.checkpoints.foreign import is_tensor, to_numpy
from jaxops._src.checkpoints.quantized import quantized_error, quantized_owner, refuse_codes

OP = "from_torch"
# What torch.compile, DataParallel and DDP, FSDP and activation checkpointing put into keys.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_PARAMETRIZED = re.compile(r"(.*?)parametrizations\.([^.]+)(\..+)")
_MOST_NESTING = 4

Path = tuple[str, ...]


def path_of(prefix: str) -> Path:
    """The names that lead to a module, without the wrappers'."""
    return tuple(name for name in prefix.split(".") if name and name not in _WRAPPERS)


@dataclasses.dataclass(frozen=True)
class Entry:
    """An item of a state dict, whose key is like `{owner}{name}{suffix}`."""

    key: str
    owner: str
    name: str
    suffix: str


@dataclasses.dataclass(frozen=True)
class Weights:
    """The entries of one module."""

    state_dict: Mapping[str, Any]
    owner: str  # what its keys start with
    entries: list[Entry]
    prefix: str  # as the caller gave it
    twin_keys: set[str]  # of modules that differ from it only by a wrapper, as a moving average may

    def names(self) -> set[str]:
        return {entry.name for entry in self.entries}

    def keys_of(self, names: Collection[str]) -> set[str]:
        """The keys that reading these parameters accounts for."""
        return self.twin_keys | {entry.key for entry in self.entries if entry.name in names}

    def tensors_under(self, *starts: str) -> set[str]:
        return {
            key
            for key, value in self.state_dict.items()
            if isinstance(key, str) and key.startswith(starts) and is_tensor(value)
        }

    def unread_keys(self, read_names: Collection[str]) -> set[str]:
        """Of the other tensors of this module and of its submodules."""
        starts = {entry.owner for entry in self.entries}
        if self.prefix:
            starts.add(self.prefix.removesuffix(".") + ".")
        return self.tensors_under(*starts) - self.keys_of(read_names)

    def parent(self, name: str) -> str:
        """What the keys of the module that holds this one as `name` start with."""
        wrappers = "|".join(_WRAPPERS)
        return re.sub(rf"(?:{re.escape(name)}\.)?(?:(?:{wrappers})\.)*$", "", self.owner)

    def read(self, name: str) -> np.ndarray:
        """The value that PyTorch would compute with."""
        unread = {entry.suffix: entry.key for entry in self.entries if entry.name == name}
        array = self._compute(unread, "")
        if array is None or unread:
            raise ValueError(
                f"{OP}: state_dict has {min(unread.values())!r} in place of a plain weight. Of the "
                "reparametrizations, only weight norm, pruning and weight drop can be read. Remove "
                "others in PyTorch, as with remove_parametrizations, and save again."
            )
        refuse_codes(OP, repr(self.owner + name), array)
        return array

    def _compute(self, unread: dict[str, str], stem: str) -> np.ndarray | None:
        """Takes what it reads out of `unread`. A part may be reparametrized in turn."""

        def has(*suffixes: str) -> bool:
            return all(any(key.startswith(stem + s) for key in unread) for s in suffixes)

        for suffixes, combine in _FORMS.items():
            if has(*suffixes):
                left = dict(unread)
                parts = [self._compute(left, stem + suffix) for suffix in suffixes]
                if (
                    all(part is not None for part in parts)
                    and (array := combine(*parts)) is not None
                ):
                    left.pop(stem, None)  # a stale or dropped copy
                    unread.clear()
                    unread.update(left)
                    return array
        if (key := unread.pop(stem, None)) is None:
            return None
        if getattr(value := self.state_dict[key], "is_quantized", False):
            raise quantized_error(OP, key)
        return to_numpy(OP, key, value)


def _normed(length: np.ndarray, direction: np.ndarray) -> np.ndarray | None:
    """The shape of `length` says along which axis the norms were taken."""
    shape = length.shape or (1,) * direction.ndim
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    if len(shape) != direction.ndim or [shape[a] for a in kept] != [
        direction.shape[a] for a in kept[:1]
    ]:
        return None
    wide, summed = direction.astype(np.float64), {*range(direction.ndim)} - {*kept}
    with np.errstate(invalid="ignore"):  # A row of zeros is NaN in PyTorch too.
        unit = wide / np.sqrt(np.square(wide).sum(tuple(summed), keepdims=True))
    return (length.astype(np.float64) * unit).astype(direction.dtype)


def _pruned(weight: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    return weight * mask.astype(weight.dtype) if mask.shape == weight.shape else None


_FORMS: dict[tuple[str, ...], Callable[..., np.ndarray | None]] = {
    ("_raw",): lambda weight: weight,  # weight drop
    ("_orig", "_mask"): _pruned,
    ("_g", "_v"): _normed,
    (".original0", ".original1"): _normed,
}


def refuse_unread(keys: Iterable[str]) -> None:
    if unread := sorted(keys):
        raise ValueError(
            f"{OP}: state_dict has tensors that this module has no place for: {unread!r:.400}. "
            "Without them, as without peepholes or the scales of quantized weights, it would "
            "compute something else. If they play no part in it, leave them out of state_dict."
        )


class _Index:
    """One state dict's entries, by the path of their module."""

    def __init__(self, state_dict: Mapping[Any, Any], parameter: re.Pattern[str]) -> None:
        self.state_dict = state_dict
        self.entries: dict[Path, list[Entry]] = {}
        self.quantized: dict[Path, Entry] = {}
        for key in (key for key in state_dict if isinstance(key, str)):
            owner = quantized_owner(key, state_dict[key])
            if owner is not None:
                self.quantized[path_of(owner)] = Entry(key, owner, key.removeprefix(owner), "")
                continue
            match = _PARAMETRIZED.fullmatch(key)
            if not (match and parameter.fullmatch(match[2])):
                match = parameter.fullmatch(key)
            if match:
                self.entries.setdefault(path_of(match[1]), []).append(Entry(key, *match.groups()))


def _nested(mapping: Mapping[Any, Any], place: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and depth > 0:
            yield f"{place}[{key!r}]", value
            yield from _nested(value, f"{place}[{key!r}]", depth - 1)


class Checkpoint:
    """A state dict, or a mapping that holds some, and in it the modules of one kind.

    `parameter` is a regular expression for the end of their keys, with a group for the parameter's
    name and one for what a reparametrization adds.
    """

    def __init__(self, checkpoint: Any, parameter: str) -> None:
        if not isinstance(checkpoint, Mapping):
            raise TypeError(
                f"{OP}: state_dict must be a mapping, as from module.state_dict(), "
                f"got {type(checkpoint).__name__}"
            )
        self._parameter = re.compile(f"(.*?){parameter}")
        self._outer = _Index(checkpoint, self._parameter)

    @functools.cached_property
    def _inner(self) -> dict[str, _Index]:
        nested = _nested(self._outer.state_dict, "state_dict", _MOST_NESTING)
        return {place: _Index(mapping, self._parameter) for place, mapping in nested}

    def owners(self) -> list[str]:
        """What the modules' keys start with. Inner state dicts count only if the outer has none."""
        indices = [self._outer] if self._outer.entries else [self._outer, *self._inner.values()]
        groups = (entries for index in indices for entries in index.entries.values())
        owners = {entry.owner for entries in groups for entry in entries}
        quantized = {entry.owner for index in indices for entry in index.quantized.values()}
        return sorted(owners | quantized)

    def _holder(self, path: Path, wanted: str) -> _Index:
        def has(index: _Index) -> bool:
            return path in index.entries or path in index.quantized

        if has(self._outer):
            return self._outer
        fitting = {place: index for place, index in self._inner.items() if has(index)}
        if len(fitting) > 1:
            raise ValueError(f"{OP}: several state dicts fit. Pass one of {', '.join(fitting)}.")
        if not fitting:
            raise self._lacking(wanted)
        return fitting.popitem()[1]

    def _lacking(self, key: str) -> ValueError:
        hint = "It must be the flat state dict of such a module, or of a model with one."
        if owners := self.owners():
            hint = f"Pass a prefix from {owners}."
        return ValueError(f"{OP}: state_dict lacks the key {key!r}. {hint}")

    def module(self, prefix: str, first: str) -> Weights:
        """`first` names a parameter that it must have."""
        check_prefix(prefix)
        index = self._holder(path := path_of(prefix), prefix + first)
        if path in index.quantized:
            raise quantized_error(OP, index.quantized[path].key)
        entries = index.entries[path]
        # Weight drop keeps the raw weights one wrapper above the others.
        owners = {e.owner for e in entries if e.suffix != "_raw"} or {entries[0].owner}
        exact = [owner for owner in (prefix, f"{prefix}.") if owner in owners]
        if len(owners) > 1 and not exact:
            raise ValueError(f"{OP}: several modules fit. Pass a prefix from {sorted(owners)}.")
        owner = (exact or [*owners])[0]

        def belongs(entry: Entry) -> bool:
            return owner.startswith(entry.owner) if entry.suffix == "_raw" else entry.owner == owner

        twin_keys = {entry.key for entry in entries if not belongs(entry)}
        return Weights(index.state_dict, owner, [*filter(belongs, entries)], prefix, twin_keys)


def check_prefix(prefix: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"{OP}: prefix must be a string, got {prefix!r}")
