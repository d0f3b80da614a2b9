"""What the NNX and Linen sLSTM modules share: the cell, the parameters' shapes, and the call."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, inexact_dtype
from jaxops._src.ops.recurrent.arguments import check_lengths
from jaxops._src.ops.recurrent.bounds import checked_lengths
from jaxops._src.ops.recurrent.scan_cell import scan_cell
from jaxops._src.primitives.recurrence import State

_OP, _GATES, _STATES = "SLSTM", 4, 4


def cell(state: State, inputs: State, products: State) -> State:
    """The cell `c` and its normalizer `n` are held divided by exp(m), so that neither overflows."""
    _, c, n, m = state
    i, f, z, o = map(jnp.add, inputs, products)
    # A zero state has nothing to keep, and must not set the scale.
    kept = jnp.where(n == 0, -jnp.inf, m + jax.nn.log_sigmoid(f))
    m = jnp.maximum(kept, i)
    i, f = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    return jax.nn.sigmoid(o) * c / n, c, n, m


def shapes(features: Any, hidden: Any, heads: Any, use_bias: bool) -> dict[str, tuple[int, ...]]:
    features = validate.static_size(_OP, "in_features", features)
    hidden = validate.static_size(_OP, "hidden_features", hidden)
    if (heads := validate.static_size(_OP, "num_heads", heads)) * hidden == 0 or hidden % heads:
        raise ValueError(f"{_OP}: num_heads must divide hidden_features, got {heads} and {hidden}")
    size = hidden // heads
    weights = {"w_ih": (features, _GATES * hidden), "w_hh": (heads, size, _GATES * size)}
    return weights | {"bias": (_GATES * hidden,)} if use_bias else dict(weights)


def for_each_head(initializer: Callable[..., Array]) -> Callable[..., Array]:
    def initialize(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        head_keys = jax.random.split(key, shape[0])
        return jax.vmap(lambda head_key: initializer(head_key, shape[1:], dtype))(head_keys)

    return initialize


def run(
    module: Any, params: Mapping[str, Array], x: Any, state: Any, **bounds: Any
) -> tuple[Array, State]:
    """Takes the options from the module's attributes."""
    x, (heads, size, _) = validate.as_data(_OP, "x", x), params["w_hh"].shape
    axes = ["time", "batch"] if module.time_major else ["batch", "time"]
    validate.check_rank(_OP, "x", x, [*axes, "features"])
    validate.check_shape(_OP, "x", x, (*x.shape[:2], len(params["w_ih"])), "as w_ih has rows")
    with jax.numpy_dtype_promotion("standard"):
        dtype = module.dtype or inexact_dtype(jnp.result_type(x, *params.values()))
    if bounds.get("lengths") is not None:  # Else a NaN in the padding would reach w_ih's gradient.
        time, batch = (x.shape[axes.index(name)] for name in ("time", "batch"))
        lengths = check_lengths(_OP, bounds["lengths"], time, (batch,))
        x, _, _ = checked_lengths(x, jnp.asarray(lengths), axes.index("time"))
    inputs = jnp.dot(x.astype(dtype), params["w_ih"].astype(dtype), precision=module.precision)
    if "bias" in params:
        inputs += params["bias"].astype(dtype)[None, None]
    shape = x.shape[axes.index("batch")], heads * size
    state = (jnp.zeros(shape, accumulation_dtype(dtype)),) * _STATES if state is None else state
    if not isinstance(state, tuple | list) or [*map(jnp.shape, state)] != [shape] * _STATES:
        raise ValueError(
            f"{_OP}: initial_state must be a tuple (h, c, n, m), each of shape {shape}"
        )
    options = {
        name: getattr(module, name)
        for name in ("time_major", "reverse", "precision", "implementation")
    }

    def head(inputs: Array, w_hh: Array, state: State) -> tuple[Array, State]:
        return scan_cell(cell, jax.lax.collapse(inputs, 2), w_hh, state, **bounds, **options)

    y, state = jax.vmap(head, (3, 0, 1), (2, 1))(
        inputs.reshape(*x.shape[:2], _GATES, heads, size),
        params["w_hh"].astype(dtype),
        tuple(jnp.reshape(array, (shape[0], heads, size)) for array in state),
    )
    return jax.lax.collapse(y, 2), tuple(array.reshape(shape) for array in state)
