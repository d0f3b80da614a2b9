"""What a custom call needs to know of the lowering that makes it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

_lowering = contextvars.ContextVar[tuple[str | None, str | None]]("lowering", default=(None, None))


@contextlib.contextmanager
def lowering(op: str, platform: str | None) -> Iterator[None]:
    """For the custom calls that are traced meanwhile.

    These are no part of JAX's cache keys. So between here and `ffi_call` there must be no `jit` or
    other cache of traces that outlives the context.
    """
    token = _lowering.set((op, platform))
    try:
        yield
    finally:
        _lowering.reset(token)


def is_for_cpu() -> bool:
    return _lowering.get()[1] == "cpu"


def ffi_call(target: str, results: Any, **options: Any) -> Callable[..., Any]:
    """As `jax.ffi.ffi_call`, with the public op's name for errors. See src/ffi/op_name.h."""
    call, (op, _) = jax.ffi.ffi_call(target, results, **options), _lowering.get()
    return call if op is None else functools.partial(call, op=op)


def refusal(reason: str) -> ValueError:
    """The error for a call that its handler could not serve."""
    op, _ = _lowering.get()
    return ValueError(reason if op is None else f"{op}: {reason}")
