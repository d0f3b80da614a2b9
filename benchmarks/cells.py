"""Users' cells: the loss and its gradients in the inputs and `w_hh`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

import jaxops
from benchmarks.workload import Call, Function, Workload, normal, with_gradients
from jaxops._src.flax.slstm import cell as slstm

Arrays = tuple[Array, ...]


def light_gru(state: Arrays, inputs: Arrays, products: Arrays) -> Arrays:
    z = nn.sigmoid(inputs[0] + products[0])
    return (z * state[0] + (1 - z) * nn.relu(inputs[1] + products[1]),)


def layer_norm_gru(state: Arrays, inputs: Arrays, products: Arrays) -> Arrays:
    gates = nn.standardize(jnp.concatenate([*map(jnp.add, inputs, products)], -1))
    r, z, n = jnp.split(gates, 3, -1)
    z = nn.sigmoid(z - 1)
    return (z * jnp.tanh(nn.sigmoid(r) * n) + (1 - z) * state[0],)


def lstm(state: Arrays, inputs: Arrays, products: Arrays) -> Arrays:
    i, f, g, o = map(jnp.add, inputs, products)
    c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


# Each with its gates and states.
CELLS: dict[str, tuple[Function, int, int]] = {
    "sLSTM": (slstm, 4, 4),
    "Light GRU": (light_gru, 2, 1),
    "Layer-normed GRU": (layer_norm_gru, 3, 1),
    "LSTM": (lstm, 4, 2),
}


def _zeros(name: str, inputs: Array, w_hh: Array) -> Arrays:
    return (jnp.zeros((inputs.shape[1], len(w_hh)), np.float32),) * CELLS[name][2]


def ours(name: str, inputs: Array, w_hh: Array, **options: Any) -> Array:
    state = _zeros(name, inputs, w_hh)
    return jaxops.scan_cell(CELLS[name][0], inputs, w_hh, state, time_major=True, **options)[0]


def _plain(name: str, unroll: int, inputs: Array, w_hh: Array) -> Array:
    cell, gates, _ = CELLS[name]

    def step(state: Arrays, x: Array) -> tuple[Arrays, Array]:
        product = state[0].astype(x.dtype) @ w_hh
        state = cell(state, *(jnp.split(a.astype(np.float32), gates, 1) for a in (x, product)))
        return state, state[0].astype(x.dtype)

    return lax.scan(step, _zeros(name, inputs, w_hh), inputs, unroll=unroll)[1]


def training_step(layer: Function) -> Function:
    return jax.value_and_grad(lambda *a: jnp.mean(layer(*a).astype(np.float32) ** 2), (0, 1))


def draw(name: str, time: int, batch: int, hidden: int, dtype: str) -> list[Array]:
    width = CELLS[name][1] * hidden
    return [
        normal((time, batch, width), dtype),
        normal((hidden, width), dtype, 1) * 0.5 / hidden**0.5,
    ]


def training(name: str, *sizes: Any, **options: Any) -> Call:
    def exact(*arrays: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return _plain(name, 1, *(array.astype(np.float32) for array in arrays))

    return Call(
        draw(name, *sizes),
        training_step(partial(ours, name, **options)),
        [training_step(partial(_plain, name, unroll)) for unroll in (4, 16)],
        None,
        reference=training_step(exact),
        tolerance=3e-2 if sizes[-1] == "bfloat16" else 5e-3,
    )


def beside_lstm(time: int, batch: int, hidden: int, dtype: str, *, backward: bool) -> Call:
    """Whole layers, with the input's product and its gradients."""

    def own(x: Array, weights: jaxops.RNNWeights) -> Array:
        return ours("LSTM", x @ weights.w_ih + weights.b_ih, weights.w_hh)

    def built_in(x: Array, weights: jaxops.RNNWeights) -> Array:
        return jaxops.lstm(x, [[weights]], time_major=True)[0]

    ((weights,),) = jaxops.init_rnn(
        jax.random.key(0, impl="rbg"), "lstm", hidden, hidden, dtype=dtype
    )
    arguments = [normal((time, batch, hidden), dtype), weights._replace(b_hh=None)]
    arguments += [normal((time, batch, hidden), dtype, 1)] * backward
    first, second = (with_gradients(f, 2) if backward else f for f in (own, built_in))
    return Call(arguments, first, [second], None, tolerance=2e-2 if dtype == "bfloat16" else 5e-3)


ROWS = {
    "C1": (("sLSTM", 512, 64, 256, "bfloat16"), 9, 13),
    "C2": (("sLSTM", 1024, 16, 768, "bfloat16"), 6, 9),
    "C3": (("Light GRU", 512, 32, 512, "bfloat16"), 7, 10),
    "C4": (("Layer-normed GRU", 256, 64, 256, "float32"), 8, 12),
}
_LAYERS = {
    "L2": (512, 64, 256, "float32"),
    "L3": (512, 64, 256, "bfloat16"),
    "L5": (256, 64, 1024, "bfloat16"),
}


def workloads() -> list[Workload]:
    row, text = partial(Workload, section="cells"), "{} {} x {} x {} {}".format
    found = [
        row(name, text(*call), partial(training, *call), must, goal)
        for name, (call, must, goal) in ROWS.items()
    ]
    normed = ROWS["C4"][0]
    found.append(
        row("C4 as a scan", text(*normed), partial(training, *normed, implementation="xla"), 0.95)
    )
    for name, sizes in _LAYERS.items():
        for backward, passes in enumerate(["fwd", "f+b"]):
            build = partial(beside_lstm, *sizes, backward=bool(backward))
            found.append(
                row(f"C as {name} {passes}", text("LSTM", *sizes), build, 0.8, target="xla")
            )
    return found
