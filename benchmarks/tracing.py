"""Times tracing with and without `accelerate`: `python -m benchmarks.tracing`. It needs no GPU.

Each time is of a new process's first trace, in the best of five that take turns.
"""

import gc
import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

import jaxops

# CPython maps and unmaps memory whenever its stack crosses the edge of a chunk. That can double a
# trace's time, by its depth alone. So each turn starts both traces at another depth.
_DEPTHS = range(0, 100, 20)


class Model(linen.Module):
    kind: str
    layers: int

    @linen.compact
    def __call__(self, ids: Array) -> Array:
        x = linen.Embed(1000, 64, param_dtype=jnp.bfloat16, dtype=jnp.bfloat16)(ids)
        for _ in range(self.layers):
            if self.kind == "transformer":
                x += linen.SelfAttention(4)(linen.LayerNorm()(x))
                x += linen.Dense(64)(linen.gelu(linen.Dense(256)(linen.LayerNorm()(x))))
            elif self.kind == "graph":
                h = linen.Dense(64, dtype=jnp.bfloat16)(x.reshape(-1, 64))
                x += linen.relu(jax.ops.segment_sum(h[ids[0]], ids[1], len(h))).reshape(x.shape)
            else:
                x = linen.RNN(linen.OptimizedLSTMCell(64))(x)
        return jnp.mean(x.astype(np.float32) ** 2)


def _call_at(depth: int, function: Callable[[], object]) -> object:
    return _call_at(depth - 1, function) if depth else function()


def _seconds(kind: str, layers: str, form: str, depth: str) -> float:
    model, ids = Model(kind, int(layers)), jax.ShapeDtypeStruct((2, 128), np.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), ids)
    loss: Any = jaxops.accelerate(model.apply) if "accelerate" in form else model.apply
    # A full collection takes a tenth of a second, and would fall into either trace by chance.
    gc.collect()
    jitted = jax.jit(jax.grad(loss) if "grad" in form else loss)
    start = time.perf_counter()
    _call_at(int(depth), lambda: jitted.trace(variables, ids))
    return time.perf_counter() - start


def main() -> None:
    if sys.argv[1:]:
        print(_seconds(*sys.argv[1:]))
        return
    print("| Model | Layers | Traced | Plain, ms | `accelerate`, ms | Ratio |\n" + "|---" * 6 + "|")
    for *model, form in itertools.product(
        ["transformer", "graph", "LSTM"], ["1", "50"], ["loss", "grad"]
    ):
        command = [sys.executable, "-m", "benchmarks.tracing", *model]
        forms = (form, f"{form} accelerate")
        turns = [
            [float(subprocess.check_output([*command, one, str(depth)])) for one in forms]
            for depth in _DEPTHS
        ]
        plain, ours = np.min(turns, axis=0)
        cells = *model, form, f"{plain * 1e3:,.0f}", f"{ours * 1e3:,.0f}", f"{ours / plain:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
