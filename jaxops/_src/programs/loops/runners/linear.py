"""A part that is affine in its carry: a running sum, or a call of the scan engine."""

import abc
import functools
from collections.abc import Sequence, Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import NATIVE_FLOATS, accumulation_dtype
from jaxops._src.core.graph import Value, broadcast_source
from jaxops._src.core.notes import shapes_of
from jaxops._src.core.sharding import share_of
from jaxops._src.primitives.scan import Terms, Time, ffi, run_scan, with_cuts
from jaxops._src.programs.loops.affine import Affine, affine_step, check_affine
from jaxops._src.programs.loops.runners.delay import delayed
from jaxops._src.programs.loops.runners.runner import PartBytes, Runner, Steps, bytes_of
from jaxops._src.programs.loops.splitting import Part
from jaxops._src.programs.rule import LeftAloneError, Settings

_SCANNED_DTYPES = (*NATIVE_FLOATS, np.complex64, np.complex128)
# The kernel's path takes some 6 passes over the states, and XLA's loop 3 and about 5 us a step. At
# 3 TB/s they are level where a step's state has about this many bytes.
_MOST_STATE_BYTES = 2**22
_FEWEST_STEPS = 8


def linear_runner(part: Part, opaque: Set[Value], settings: Settings) -> Runner:
    """`opaque` has the values whose producers belong to other parts."""
    aval = part.carries[0].aval
    is_integer = jax.dtypes.issubdtype(aval.dtype, np.integer)
    carry = f"its carry {part.place_of(part.carries[0])} is {shapes_of([aval])}"
    if not (is_integer or aval.dtype in _SCANNED_DTYPES) or aval.size == 0:
        raise LeftAloneError(f"{carry}, and the kernels carry only floats")
    check_affine(part)
    total = SumRunner(part, opaque)
    is_sum = total.shapes.factor is None and total.shapes.cuts is None
    if is_sum and (is_integer or not part.emitted):
        return total
    if is_integer:
        raise LeftAloneError(f"{carry}, and the kernels carry only floats")
    scan = LinearScanRunner(part, opaque, settings)
    if reason := scan.why_slower(copies=1):
        raise LeftAloneError(reason)
    return scan


class _AffineRunner(Runner, abc.ABC):
    def __init__(self, part: Part, opaque: Set[Value]) -> None:
        super().__init__(part)
        (self._carry,) = part.carries
        self._wide = accumulation_dtype(self._carry.aval.dtype)
        self._sources = {value: broadcast_source(value, opaque) for value in part.operands}

    @property
    def needs(self) -> list[Value]:
        sources = dict.fromkeys(source for source, _ in self._sources.values())
        return [source for source in sources if source in self.part.varying]

    @property
    def gives(self) -> list[Value]:
        return [self._carry, self.part.next[0]] if self.part.emitted else []

    def carried(self, carry: Array) -> Array:
        return carry.astype(self._wide)

    @functools.cached_property
    def shapes(self) -> Affine:
        """Of the terms of two steps."""
        sources = list(dict.fromkeys(source for source, _ in self._sources.values()))

        def terms(rows: list[Array]) -> Affine:
            return self._terms(Steps(2, {}, dict(zip(sources, rows, strict=True))))

        def rows_like(source: Value) -> jax.ShapeDtypeStruct:
            count = 2 if source in self.part.varying else 1
            return jax.ShapeDtypeStruct((count, *source.aval.shape), source.aval.dtype)

        return jax.eval_shape(terms, list(map(rows_like, sources)))

    def _terms(self, steps: Steps) -> Affine:
        operands = {}
        for value, (source, axes) in self._sources.items():
            rows = steps.rows(source)
            new_axes = [1 + axis for axis in range(value.aval.ndim) if axis not in axes]
            operands[value] = lax.expand_dims(rows, new_axes)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            terms = affine_step(self.part, operands)
        rank = 1 + self._carry.aval.ndim
        return jax.tree.map(lambda array: lax.broadcast_to_rank(array, rank), terms)

    def _offsets(self, terms: Affine, time: int, dtype: np.dtype) -> Array:
        offset = jnp.zeros((), dtype) if terms.offset is None else terms.offset
        return jnp.broadcast_to(offset, (time, *self._carry.aval.shape)).astype(dtype)

    def _stacks(self, first: Array, following: Array) -> list[Array]:
        if not self.part.emitted:
            return []
        dtype = self._carry.aval.dtype
        following = following.astype(dtype)
        is_reversed = self.part.loop.is_reversed
        return [delayed(first.astype(dtype), following, is_reversed=is_reversed), following]


class SumRunner(_AffineRunner):
    """A counter, or a float total that no step reads."""

    description = "a sum"

    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        (first,) = carries
        offsets = self._offsets(self._terms(steps), steps.time, self._wide)
        last = first + offsets.sum(0, dtype=self._wide)
        if not self.part.emitted:
            return [last], []
        following = first[None] + lax.cumsum(offsets, 0, reverse=self.part.loop.is_reversed)
        return [last], self._stacks(first, following)


class LinearScanRunner(_AffineRunner):
    description = "linear_scan"
    trains_faster_without_kernel = False

    def __init__(self, part: Part, opaque: Set[Value], settings: Settings) -> None:
        super().__init__(part, opaque)
        self._settings = settings

    def why_slower(self, copies: int) -> str | None:
        if self.part.loop.time < _FEWEST_STEPS:
            return f"linear_scan pays from {_FEWEST_STEPS} steps on"
        if self._carry.aval.ndim >= ffi.MOST_AXES:
            return f"linear_scan takes a state of up to {ffi.MOST_AXES - 1} axes"
        aval = self._carry.aval
        if share_of(copies * aval.size, [aval]) * aval.dtype.itemsize > _MOST_STATE_BYTES:
            return "by an estimate, a state so large keeps XLA's own loop as busy as a kernel"
        return None

    def has_kernel(self, copies: int, *, trains: bool) -> bool:
        return self.why_slower(copies) is None

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        """Of the steps. It is the carry's own where that rounds neither factors nor offsets."""
        factor, offset, cuts = self.shapes
        narrow = self._carry.aval.dtype
        has_one_factor = factor is None or (factor.shape[0] == 1 and cuts is None)
        stored = [offset] if has_one_factor else [offset, factor]
        is_exact = all(array is None or array.dtype == narrow for array in stored)
        return narrow if is_exact else self._wide

    def _reads(self, row: Value) -> bool:
        return not self.part.loop.step.reached_from([row]).isdisjoint(self.needs)

    @property
    def step_bytes(self) -> PartBytes:
        loop = self.part.loop
        factor, _, cuts = self.shapes
        varies = cuts is not None or (factor is not None and factor.shape[0] > 1)
        array = self._carry.aval.size * self._dtype.itemsize
        terms = (2 if varies else 1) * array
        # XLA's loop holds the cotangents of its outputs and of its temporary slices too.
        held_anyway = bytes_of([*loop.outputs, *filter(self._reads, loop.temporary_slices)])
        # In `a * s + b`, slices are the kernel's operands as they are.
        names = [equation.name for equation in self.part.equations]
        is_given = names == ["mul", "add"] and set(self.part.operands) <= set(loop.slices)
        return PartBytes(
            inputs=0 if is_given else terms,
            outputs=array,
            backward=max(terms + array - held_anyway, 0),
        )

    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        (first,) = carries
        affine = self._terms(steps)
        time = Time(-1 - first.ndim, self.part.loop.is_reversed, gives_last=True)
        offsets = self._offsets(affine, steps.time, self._dtype)
        factor = jnp.ones((1,) * offsets.ndim) if affine.factor is None else affine.factor
        terms = Terms(factor.astype(self._wide), offsets, first[None])
        if affine.cuts is not None:
            cuts = jnp.broadcast_to(affine.cuts, (steps.time, *affine.cuts.shape[1:]))
            terms = with_cuts(terms, cuts, time)
        if not time.is_constant(terms.a):
            terms = terms._replace(a=terms.a.astype(self._dtype))
        following, last = run_scan(terms, time, self._settings.caller("linear_scan"))
        return [last[0]], self._stacks(first, following)
