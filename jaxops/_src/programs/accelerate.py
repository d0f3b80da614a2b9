"""`accelerate`: the kernels, for a program that does not know of them."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxops._src.core import native, notes, validate
from jaxops._src.core.picking import pick
from jaxops._src.programs.rewriting import Rewriter
from jaxops._src.programs.sites import Settings

Function = TypeVar("Function", bound=Callable[..., Any])


def accelerate(fn: Function, *, reproducible: bool = False) -> Function:
    """Computes what `fn` does, with jaxops' kernels where they are faster or more exact.

    It takes row gathers, scatter-adds and recurrent scans, and changes a result only by rounding.
    Put it inside `grad`, and `jit` outside. `explain` shows what it takes and what it leaves.

    Args:
        fn: Any function that could run under `jit`. Its arguments that are no arrays stay as they
            are, and what it changes in NNX arguments is kept. Pass it the modules that it changes.
        reproducible: Takes every sum that it can, even if XLA's atomics would be faster.
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be a function, got {type(fn).__name__}")
    reproducible = validate.static_flag("accelerate", "reproducible", reproducible)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return fn(*args, **kwargs)
        run = functools.partial(_run, settings=Settings(native.default_platform(), reproducible))
        if "flax.nnx" not in sys.modules:
            return run(lambda: fn(*args, **kwargs))
        from jaxops._src.flax.nnx.arguments import call_in_own_trace

        return call_in_own_trace(run, fn, args, kwargs)

    return cast(Function, accelerated)


def _run(function: Callable[[], Any], settings: Settings) -> Any:
    """`function` closes over its arguments, so that what is static stays so."""
    rebuilds = []

    def arrays() -> list[jax.Array]:
        leaves, rebuild = pick(function(), lambda value: isinstance(value, jax.Array))
        rebuilds.append(rebuild)
        return leaves

    traced = Rewriter(settings)(jax.make_jaxpr(arrays)())
    if own := notes.current():
        own.has_accelerated = True
    return rebuilds[0](map(jnp.asarray, jax.core.eval_jaxpr(traced.jaxpr, traced.consts)))
