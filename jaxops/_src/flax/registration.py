"""Tells `accelerate` of NNX's objects. It imports no Flax: whoever has such an object has."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxops._src.programs import arguments


def _is_nnx_object(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _call(
    run: arguments.Run, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    from jaxops._src.flax.nnx.arguments import call_in_other_trace

    return call_in_other_trace(run, fn, args, kwargs)


def register_nnx() -> None:
    arguments.register(arguments.Library(_is_nnx_object, _call))
