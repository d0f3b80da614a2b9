"""`accelerate`: the kernels, for a program that does not know of them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxops._src.core import native, notes, validate
from jaxops._src.programs import arguments
from jaxops._src.programs.rewriting import run_rewritten
from jaxops._src.programs.rule import Settings

Function = TypeVar("Function", bound=Callable[..., Any])

_PLATFORMS = (None, "cpu", "cuda", "rocm", "tpu")


def accelerate(
    fn: Function, *, reproducible: bool = False, platform: str | None = None
) -> Function:
    """Computes what `fn` does, with jaxops' kernels where they are faster or more exact.

    It takes loops, gathers, sums and maxima by ids, attention over edges, and one-hot and sparse
    products, and changes a result only by rounding.
    Put it inside `grad`, and `jit` outside. `explain` shows what it takes and what it leaves.

    Args:
        fn: Any function that could run under `jit`. Its arguments that are no arrays stay as they
            are, and what it changes in NNX arguments is kept. Pass it the modules that it changes.
        reproducible: Every sum of floats repeats bit for bit, even where XLA's atomics would be
            faster or need less memory. If one cannot, a `ValueError` names it.
        platform: What to decide for: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`. By default, the
            default device's. On a machine without a GPU, `"cuda"` decides as for an H100, and the
            program still runs.
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be a function, got {type(fn).__name__}")
    reproducible = validate.static_flag("accelerate", "reproducible", reproducible)
    if not isinstance(platform, str | None) or platform not in _PLATFORMS:
        raise ValueError(f"accelerate: platform must be one of {_PLATFORMS}, got {platform!r}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return fn(*args, **kwargs)
        settings = Settings(platform or native.default_platform(), reproducible)
        if platform and (taken := notes.current()):
            taken.platform = platform
        return arguments.call(functools.partial(run_rewritten, settings), fn, args, kwargs)

    return cast(Function, accelerated)
