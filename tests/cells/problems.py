"""A call of `scan_cell` with random inputs, and its oracle: a plain `lax.scan` in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.cells.cells import CELLS
from tests.recurrent.problems import PRECISIONS, with_gradients
from tests.tolerance import assert_close_after_steps, wide


@dataclasses.dataclass(frozen=True)
class Problem:
    """Its arrays are time-major, and transposed around the call unless `time_major`."""

    cell: str
    time: int = 5
    batch: int = 4
    hidden: int = 6
    precision: str = "float32"
    ragged: bool = True
    resets: bool = False
    time_major: bool = False
    reverse: bool = False

    def __str__(self):
        changed = [
            f.name for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default
        ]
        return "-".join([self.cell, *(f"{name}={getattr(self, name)}" for name in changed)])

    def draw(self, rng):
        """(closure, inputs, w_hh, state), (lengths, resets), and the cotangents of (y, state)."""
        (_, gates, states, shapes), dtype = CELLS[self.cell], PRECISIONS[self.precision][0]
        real = np.float64 if dtype == np.float64 else np.float32
        sizes = {"b": self.batch, "h": self.hidden, "3h": 3 * self.hidden}

        def normal(shape, dtype=real, scale=0.5):
            return np.asarray(rng.standard_normal([sizes.get(n, n) for n in shape]) * scale, dtype)

        def state():
            return tuple(normal("bh") for _ in range(states))

        steps, width, initial = (self.time, self.batch), gates * self.hidden, state()
        if self.cell == "slstm":  # whose normalizer is positive
            initial = (*initial[:2], 1 + abs(initial[2]), initial[3])
        weights = normal(("h", width), dtype, self.hidden**-0.5)
        floats = [*map(normal, shapes)], normal((*steps, width), dtype, 1), weights, initial
        lengths = np.concatenate([[self.time, 0], rng.integers(0, self.time + 1, self.batch)])
        lengths = rng.permutation(lengths[: self.batch]).astype(np.int32) if self.ragged else None
        resets = rng.random(steps) < 0.25 if self.resets else None
        dy, d_state = normal((*steps, "h"), dtype, 1), state()
        if self.cell == "slstm":  # Only h is smooth where rounding could change which is larger.
            d_state = (d_state[0], *map(np.zeros_like, d_state[1:]))
        return floats, (lengths, resets), (dy, d_state)

    def op(self, implementation):
        def call(closure, inputs, w_hh, state, bounds):
            axis = 0 if self.time_major else 1
            inputs, resets = jax.tree.map(lambda a: jnp.swapaxes(a, 0, axis), (inputs, bounds[1]))
            y, state = jaxops.scan_cell(
                functools.partial(CELLS[self.cell][0], closure),
                *(inputs, w_hh, state),
                lengths=bounds[0],
                resets=resets,
                time_major=self.time_major,
                reverse=self.reverse,
                precision=PRECISIONS[self.precision][1],
                implementation=implementation,
            )
            return y.swapaxes(0, axis), state

        return call

    def oracle(self, closure, inputs, w_hh, state, bounds):
        """The padding gets inputs of 1, for which every cell here is finite."""
        (cell, gates, *_), (lengths, resets) = CELLS[self.cell], bounds
        time, batch, _ = inputs.shape
        is_active = (
            np.arange(time)[:, None] < (np.full(batch, time) if lengths is None else lengths)[None]
        )
        is_cut = is_active & (False if resets is None else resets)
        if self.reverse:
            is_cut = np.concatenate([is_cut[1:], np.zeros((1, batch), bool)])

        def step(old, now):
            x, is_active, is_cut = now
            state = tuple(jnp.where(is_cut, 0, array) for array in old)
            arrays = jnp.where(is_active, x, 1), state[0] @ w_hh
            new = cell(closure, state, *(jnp.split(array, gates, 1) for array in arrays))
            kept = tuple(jnp.where(is_active, *pair) for pair in zip(new, old, strict=True))
            return kept, jnp.where(is_active, new[0], 0)

        steps = inputs, is_active[..., None], is_cut[..., None]
        return lax.scan(step, state, steps, reverse=self.reverse)[::-1]

    def expected(self, floats, bounds, cotangents, transform=with_gradients):
        function = transform(self.oracle)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            arrays = jax.tree.map(wide, (floats, cotangents))
            return jax.device_get(jax.jit(lambda a, b: function(a, bounds, b))(*arrays))

    def assert_close(self, actual, expected):
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        dtype = np.float16 if self.precision == "tf32" else PRECISIONS[self.precision][0]
        terms = self.time * max(CELLS[self.cell][1] * self.hidden, self.batch, 64)
        for (path, one), other in zip(
            jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
        ):
            # A scalar's gradient is one sum, with no neighbours to tell how large its terms are.
            own = terms * (1 if np.ndim(other) else self.batch * self.hidden)
            assert_close_after_steps(one, other, dtype, own, jax.tree_util.keystr(path))

    def check(self, implementation, rng, *, plain=False):
        """With `plain`, also the forward pass that saves nothing."""
        arguments = self.draw(rng)
        expected = self.expected(*arguments)
        with jax.enable_x64(self.precision == "float64"):
            actual = jax.jit(with_gradients(self.op(implementation)))(*arguments)
            if plain:
                results = jax.jit(self.op(implementation))(*arguments[0], arguments[1])
                self.assert_close(results, expected[0])
        given = jax.tree.leaves((arguments[2], arguments[0]))
        assert [array.dtype for array in jax.tree.leaves(actual)] == [a.dtype for a in given]
        self.assert_close(actual, expected)
