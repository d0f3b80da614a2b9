"""What each result of a scan is, as plain data, and how the scan engine computes it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives.scan import Terms, Time, run_scan, with_cuts
from jaxops._src.programs.associative.laws import Role


class Operand(NamedTuple):
    number: int  # among the site's operands
    places: tuple[int | None, ...]  # of its axes among the result's. None for one of size 1.
    is_flipped: bool  # in time

    def axis_of(self, place: int) -> int | None:
        """Its axis that is that one of the result's, if it varies along it."""
        return self.places.index(place) if place in self.places else None


class Recurrence(NamedTuple):
    role: Role
    shape: tuple[int, ...]
    dtype: np.dtype
    time_axis: int
    a: Operand | None
    b: Operand | None
    flags: Operand | None

    @property
    def steps(self) -> int:
        return self.shape[self.time_axis]

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in (self.b, self.a, self.flags) if operand is not None]

    @property
    def time(self) -> Time:
        return Time(self.time_axis - len(self.shape), reverse=self.operands[0].is_flipped)


def _arrays(
    recurrence: Recurrence, operands: Sequence[Array]
) -> tuple[Array, Array | None, Array | None]:
    """a, b and the flags. `a` is wide, so that a broadcast's gradient is summed wide."""
    _, shape, dtype, _, *parts = recurrence
    time = recurrence.time
    a, b, flags = (_aligned(part, operands, len(shape), time) for part in parts)
    a = jnp.ones((1,) * len(shape), dtype) if a is None else a
    if b is not None:
        b = jnp.broadcast_to(b.astype(dtype), shape)
    if flags is not None:
        flags_shape = time.step_shape(flags.shape, recurrence.steps)
        flags = jnp.broadcast_to(flags.astype(np.bool_), flags_shape)
    return a.astype(accumulation_dtype(dtype)), b, flags


def _scan(terms: Terms, time: Time, caller: Caller) -> list[Array]:
    if not time.is_constant(terms.a):
        terms = terms._replace(a=terms.a.astype(terms.b.dtype))
    return run_scan(terms, time, caller)


def run_chunk(
    recurrence: Recurrence, operands: Sequence[Array], state: Array, is_first: Array, caller: Caller
) -> list[Array]:
    """The states of some steps, and the last one wide. `is_first` marks the scan's first step."""
    time = recurrence.time._replace(gives_last=True)
    chunk = recurrence._replace(shape=time.step_shape(recurrence.shape, len(is_first)))
    a, b, flags = _arrays(chunk, operands)
    # The program never reads the first `a`, which may be NaN.
    if len(is_first) == 1 or not time.is_constant(a):
        a = jnp.where(is_first.reshape(time.step_shape((1,) * a.ndim, len(is_first))), 0, a)
    terms = Terms(a, b, state)
    return _scan(terms if flags is None else with_cuts(terms, flags, time), time, caller)


def run_step(
    recurrence: Recurrence, operands: Sequence[Array], state: Array, is_first: Array
) -> Array:
    """The next state, which is wide. All arrays have a time axis of one step."""
    a, b, flags = _arrays(recurrence._replace(shape=state.shape), operands)
    assert b is not None
    # Nothing crosses a restart, and the program never reads the first `a`. Either may be NaN.
    restarts = is_first if flags is None else is_first | flags
    return jnp.where(restarts, 0, a) * jnp.where(restarts, 0, state) + b.astype(state.dtype)


def run(recurrence: Recurrence, operands: Sequence[Array], caller: Caller) -> Array:
    role, shape, dtype, axis, *_ = recurrence
    time = recurrence.time
    a, b, flags = _arrays(recurrence, operands)
    if role is Role.FLAGGED:
        result = lax.associative_scan(jnp.logical_or, flags, reverse=time.reverse, axis=axis)
    elif role is Role.STATE:
        assert b is not None
        (result,) = _scan(_terms_of_states(a, b, flags, time), time, caller)
    else:
        restarts = flags if role is Role.RESTARTED else None
        (result,) = _scan(_terms_of_products(a, restarts, shape[axis], dtype, time), time, caller)
    if time.reverse:  # XLA cancels this with the flip that follows the site.
        result = jnp.flip(result, axis)
    return jnp.broadcast_to(result.astype(dtype), shape)


def _aligned(
    part: Operand | None, operands: Sequence[Array], rank: int, time: Time
) -> Array | None:
    """With the result's axes, and its steps in the order that `time` runs through."""
    if part is None:
        return None
    units = [axis for axis, place in enumerate(part.places) if place is None]
    places = [place for place in part.places if place is not None]
    array = lax.squeeze(operands[part.number], units)
    array = lax.transpose(array, [places.index(place) for place in sorted(places)])
    array = lax.expand_dims(array, [axis for axis in range(rank) if axis not in places])
    needs_flip = part.is_flipped != time.reverse and not time.is_constant(array)
    return jnp.flip(array, time.axis) if needs_flip else array


def _terms_of_states(a: Array, b: Array, flags: Array | None, time: Time) -> Terms:
    terms = Terms(a, b, None)
    if flags is not None:
        terms = with_cuts(terms, flags, time)
    if time.is_constant(terms.a):
        return terms
    # The program never reads the first `a`. The engine multiplies it by zero, which NaN survives.
    without_first = time.backwards().previous(terms.a, None)
    return terms._replace(a=time.previous(without_first, None))


def _terms_of_products(
    a: Array, restarts: Array | None, count: int, dtype: np.dtype, time: Time
) -> Terms:
    """A product is a state that starts at 1 and gets no inputs, but for `a` itself at a restart."""
    inputs = jnp.zeros_like(a, shape=time.step_shape(a.shape, count))
    if restarts is not None:
        inputs = jnp.where(restarts, a, inputs)
    terms = Terms(a, inputs.astype(dtype), jnp.ones_like(time.first(inputs)))
    return terms if restarts is None else with_cuts(terms, restarts, time)
