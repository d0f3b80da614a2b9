"""A minGRU that recalls one marked symbol from early in a sequence of 1,024.

Its gates depend on the input alone, so training is one `linear_scan` over the whole sequence. The
trained model then reads sequences as a stream, a chunk at a time, carrying only its state.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxops

SYMBOLS, LENGTH, CHUNK = 8, 1024, 64
BATCH, WIDTH, RATE = 32, 32, 0.02


class MinGru(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        # The units start out remembering for 2 steps, up to several sequences.
        biases = nnx.initializers.constant(-jnp.linspace(0, np.log(4 * LENGTH), WIDTH))
        self.gate = nnx.Linear(SYMBOLS + 1, WIDTH, bias_init=biases, rngs=rngs)
        self.candidate = nnx.Linear(SYMBOLS + 1, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.answer = nnx.Linear(WIDTH, SYMBOLS, rngs=rngs)

    def __call__(self, x: Array, state: Array | None = None) -> tuple[Array, Array]:
        """The logits after [batch, time, features], and the state there."""
        z = nnx.sigmoid(self.gate(x))
        _, state = jaxops.linear_scan(
            1 - z, z * self.candidate(x), state, axis=1, return_state=True
        )
        return self.answer(self.norm(state)), state


def draw(rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """One-hot symbols with a last feature for the mark, and the marked symbols."""
    symbols, places = rng.integers(0, SYMBOLS, (count, LENGTH)), rng.integers(0, LENGTH // 8, count)
    x = np.eye(SYMBOLS + 1, dtype=np.float32)[symbols]
    x[np.arange(count), places, -1] = 4
    return jnp.asarray(x), jnp.asarray(symbols[np.arange(count), places])


@nnx.jit
def train_step(model: MinGru, optimizer: nnx.Optimizer, x: Array, labels: Array) -> Array:
    def cross_entropy(model: MinGru) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x)[0], labels).mean()

    loss, gradients = nnx.value_and_grad(cross_entropy)(model)
    optimizer.update(model, gradients)
    return loss


def streamed(model: MinGru, x: Array) -> Array:
    state, read = jnp.zeros((len(x), WIDTH)), nnx.jit(MinGru.__call__)
    for chunk in jnp.split(x, LENGTH // CHUNK, axis=1):
        logits, state = read(model, chunk, state)
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be at least 1")

    model, rng, start = MinGru(nnx.Rngs(0)), np.random.default_rng(0), time.perf_counter()
    optimizer = nnx.Optimizer(model, optax.adam(RATE), wrt=nnx.Param)
    print(f"{BATCH} sequences of {LENGTH} a step, on {jax.devices()[0].device_kind}")
    for step in range(1, steps + 1):
        loss = train_step(model, optimizer, *draw(rng, BATCH))
        if step % 50 == 0:
            seconds = time.perf_counter() - start
            print(f"step {step:3}/{steps}  loss {loss:.3f}  {seconds:.0f} s", flush=True)
    x, labels = draw(rng, 512)
    print(f"Held-out accuracy, streamed: {np.mean(streamed(model, x).argmax(-1) == labels):.1%}")
    print(f"Chance baseline: {1 / SYMBOLS:.1%}")


if __name__ == "__main__":
    main()
