"""A recurrent call with random inputs, made on jaxops and on the oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._src.core.recurrent_params import Architecture
from tests.recurrent import oracle
from tests.tolerance import assert_close_after_steps

CELLS = ["lstm", "gru", "tanh", "relu"]
# The dtype and the precision of each kind of arithmetic.
PRECISIONS = {
    "float16": (jnp.float16, "default"),
    "bfloat16": (jnp.bfloat16, "default"),
    "tf32": (jnp.float32, "default"),
    "float32": (jnp.float32, "highest"),
    "float64": (jnp.float64, "highest"),
}


def family(cell):
    return cell if cell in ("lstm", "gru") else "rnn"


def run(cell, x, params, state=None, lengths=None, **options):
    """The public function for `cell`, with a plain tuple for its state."""
    if cell == "lstm":
        y, state = jaxops.lstm(
            x, params, state and jaxops.LSTMState(*state), lengths=lengths, **options
        )
        return y, tuple(state)
    op = jaxops.gru if cell == "gru" else functools.partial(jaxops.rnn, nonlinearity=cell)
    y, h = op(x, params, state and state[0], lengths=lengths, **options)
    return y, (h,)


def with_gradients(function):
    """Of `function(*inputs, lengths)`: (inputs, lengths, cotangents) -> (results, gradients)."""

    def both(inputs, lengths, cotangents):
        results, pull_back = jax.vjp(lambda *inputs: function(*inputs, lengths), *inputs)
        return results, pull_back(cotangents)

    return both


@dataclasses.dataclass(frozen=True)
class Problem:
    """Its arrays are time-major, and transposed around the call unless `time_major`."""

    cell: str = "lstm"
    time: int = 5
    batch: int = 3
    features: int = 2
    hidden: int = 3
    layers: int = 1
    directions: int = 1
    projection: int | None = None
    precision: str = "float32"
    ragged: bool = True
    biases: tuple = ("b_ih", "b_hh")
    time_major: bool = False
    reverse: bool = False
    cell_clip: tuple | None = None

    def __str__(self):
        fields = dataclasses.fields(self)[1:]
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        return "-".join([self.cell, *(f"{name}={getattr(self, name)}" for name in changed)])

    def draw(self, rng):
        """(x, params, state), the lengths, and the cotangents of (y, state)."""
        dtype = PRECISIONS[self.precision][0]
        state_dtype = np.float64 if dtype == np.float64 else np.float32
        sizes = (self.features, self.hidden, self.layers, self.directions, self.projection)
        architecture = Architecture(family(self.cell), *sizes)

        def normal(shape, dtype, scale=1):
            return (rng.standard_normal(shape) * scale).astype(dtype)

        def weights(layer):
            return jaxops.RNNWeights(
                *(
                    normal(shape, dtype, 0.5 if name[0] == "b" else max(shape[0], 1) ** -0.5)
                    if shape and (name[0] == "w" or name in self.biases)
                    else None
                    for name, shape in architecture.shapes(layer)._asdict().items()
                )
            )

        def state():
            sizes = [architecture.output_size, self.hidden][: 2 if self.cell == "lstm" else 1]
            count = self.layers * self.directions
            return tuple(normal((count, self.batch, size), state_dtype, 0.5) for size in sizes)

        params = [[weights(layer) for _ in range(self.directions)] for layer in range(self.layers)]
        x = normal((self.time, self.batch, self.features), dtype)
        dy = normal((self.time, self.batch, self.directions * architecture.output_size), dtype)
        # The longest and the shortest come first, as far as the batch goes.
        lengths = np.concatenate([[self.time, 0], rng.integers(0, self.time + 1, self.batch)])
        lengths = rng.permutation(lengths[: self.batch]).astype(np.int32) if self.ragged else None
        return (x, params, state()), lengths, (dy, state())

    def op(self, implementation):
        options = {"cell_clip": self.cell_clip} if self.cell_clip else {}
        options |= {"time_major": self.time_major, "reverse": self.reverse}
        options |= {"precision": PRECISIONS[self.precision][1], "implementation": implementation}

        def call(x, params, state, lengths):
            axis = 0 if self.time_major else 1
            y, state = run(self.cell, jnp.swapaxes(x, 0, axis), params, state, lengths, **options)
            return y.swapaxes(0, axis), state

        return call

    def oracle(self, x, params, state, lengths):
        options = {"reverse": self.reverse, "cell_clip": self.cell_clip}
        options["extended"] = self.precision == "float64"
        return oracle.layers(self.cell, x, params, state, lengths, **options)

    def expected(self, inputs, lengths, cotangents):
        results, pull_back = self.oracle(*inputs, lengths)
        return results, pull_back(cotangents)

    def assert_close(self, actual, expected):
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        dtype = np.float16 if self.precision == "tf32" else PRECISIONS[self.precision][0]
        terms = self.layers * self.time * max(4 * self.hidden, self.batch, 16)
        for (path, one), other in zip(
            jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
        ):
            assert_close_after_steps(one, other, dtype, terms, jax.tree_util.keystr(path))

    def check(self, implementation, rng):
        """Outputs, states and every gradient against the oracle's."""
        arguments = self.draw(rng)
        with jax.enable_x64(self.precision == "float64"):
            actual = jax.jit(with_gradients(self.op(implementation)))(*arguments)
        given = jax.tree.leaves((arguments[2], arguments[0]))
        assert [array.dtype for array in jax.tree.leaves(actual)] == [a.dtype for a in given]
        self.assert_close(actual, self.expected(*arguments))
