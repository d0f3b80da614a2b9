"""The forms that a loop can take, under the `vmap`s that it has met."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
from jax import Array

Function = Callable[..., Sequence[Array]]


class Forms(Protocol):
    """Functions with the same results. `copies` is how many of them `vmap` runs side by side."""

    def original(self, *operands: Array) -> Sequence[Array]: ...

    def without_derivative(self, copies: int) -> Function: ...

    def for_gradient(self, copies: int, moving: Sequence[bool]) -> Function:
        """`moving` says which operands have tangents."""


class Batch(NamedTuple):
    size: int
    axes: tuple[int | None, ...]  # of the operands


@dataclasses.dataclass(frozen=True, repr=False)
class MappedForms:
    forms: Forms
    batches: tuple[Batch, ...] = ()  # from the innermost `vmap` outwards

    def __repr__(self) -> str:
        return f"{self.copies} copies"

    @property
    def copies(self) -> int:
        return math.prod(batch.size for batch in self.batches)

    def original(self) -> Function:
        return self._mapped(self.forms.original)

    def without_derivative(self) -> Function:
        return self._mapped(self.forms.without_derivative(self.copies))

    def for_gradient(self, moving: Sequence[bool]) -> Function:
        return self._mapped(self.forms.for_gradient(self.copies, moving))

    def _mapped(self, function: Function) -> Function:
        for size, axes in self.batches:
            function = jax.vmap(function, axes, axis_size=size)
        return function
