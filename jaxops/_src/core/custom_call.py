"""Custom calls, and what they need to know of the lowering that makes them."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_lowering = contextvars.ContextVar[tuple[str | None, str | None]]("lowering", default=(None, None))


@contextlib.contextmanager
def lowering(op: str | None, platform: str | None) -> Iterator[None]:
    """For the custom calls that are traced meanwhile.

    These are no part of JAX's cache keys. So between here and `ffi_call` there must be no `jit` or
    other cache of traces that outlives the context.
    """
    token = _lowering.set((op, platform))
    try:
        yield
    finally:
        _lowering.reset(token)


def shared() -> contextlib.AbstractContextManager[None]:
    """For calls that name no op. XLA then merges equal ones, whichever ops made them."""
    return lowering(None, _lowering.get()[1])


def is_for_cpu() -> bool:
    return _lowering.get()[1] == "cpu"


def is_for_gpu() -> bool:
    return _lowering.get()[1] == "cuda"


def has_doubles() -> bool:
    """Whether it is for a platform that we know to have float64 in hardware."""
    return _lowering.get()[1] in ("cpu", "cuda")


def ffi_call(
    target: str,
    operands: Sequence[Array | None],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
    /,
    **attributes: Any,
) -> list[Any]:
    """Calls a target of src/ffi/target.h. `aliases` maps operands to the results they become.

    None is an array that the call does not use. It goes as an empty one, or after the last that is
    used not at all, so a call that leaves out what a target has gained keeps its older form.
    """
    if (op := _lowering.get()[0]) is not None:
        attributes["op"] = op
    if aliases and len(aliases) > 1 and not is_for_cpu():
        # Where XLA fuses a slice into the call, it gives results that start out equal one buffer.
        apart = jax.lax.optimization_barrier({i: operands[i] for i in aliases})
        operands = [apart.get(i, operand) for i, operand in enumerate(operands)]
    absent = jnp.zeros(0, np.int32)

    def passed(arrays: Sequence[Any]) -> list[Any]:
        last = max(i for i, array in enumerate(arrays) if array is not None)
        return [absent if array is None else array for array in arrays[: last + 1]]

    call = jax.ffi.ffi_call(target, passed(results), input_output_aliases=dict(aliases or {}))
    arrays = call(*passed(operands), **attributes)
    return [None if result is None else arrays[i] for i, result in enumerate(results)]


def refusal(reason: str) -> ValueError:
    """The error for a call that its handler could not serve."""
    op, _ = _lowering.get()
    return ValueError(reason if op is None else f"{op}: {reason}")
