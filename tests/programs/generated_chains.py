"""Builds loops whose steps are chains of parts, coupled or not."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.programs.derivatives import forward_mode, reverse_mode
from tests.programs.helpers import is_float
from tests.programs.step_parts import PARTS, Now

BATCH, HIDDEN = 3, 4
DERIVATIVES = {
    "reverse": reverse_mode,
    "forward": forward_mode,
    "forward over reverse": lambda function: forward_mode(reverse_mode(function)),
    "reverse over reverse": lambda function: reverse_mode(reverse_mode(function)),
}


@dataclasses.dataclass(frozen=True)
class Chain:
    parts: tuple[str, ...]
    # The first part also reads the last one's signal of the step before, which makes them one.
    has_feedback: bool = False
    has_side_branch: bool = False  # The last part reads the loop's input, not the part before it.
    loop: str = "scan"
    mapped: str | None = None
    has_checkpoint: bool = False
    derivative: str = "reverse"


def draw_chain(seed):
    rng = np.random.default_rng(seed)
    names = list(PARTS)
    with_kernels = [name for name in names if PARTS[name].engine in ("cell", "linear")]
    parts = [names[seed % len(names)], rng.choice(with_kernels), *rng.choice(names, seed % 3)]
    # JAX has no forward mode for a custom VJP.
    has_vjp = not {"reset_first_gru", "three_products", "spiking"}.isdisjoint(parts)
    modes = ["reverse", "reverse", "reverse over reverse"] if has_vjp else ["reverse", *DERIVATIVES]
    return Chain(
        parts=tuple(map(str, rng.permutation(parts))),
        has_feedback=rng.random() < 0.15,
        has_side_branch=rng.random() < 0.3,
        loop=str(rng.choice(["scan", "reversed", "unrolled", "fori_loop"])),
        mapped=[None, None, None, "inputs", "weights"][rng.integers(5)],
        has_checkpoint=rng.random() < 0.2,
        derivative=str(rng.choice(modes)),
    )


def draw_arguments(chain, rng, steps):
    def uniform(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    count = len(chain.parts)
    weights = uniform(*[2] * (chain.mapped == "weights"), count, HIDDEN, 4 * HIDDEN) / 2
    x = uniform(*[2] * (chain.mapped == "inputs"), steps, BATCH, HIDDEN)
    return (weights, uniform(count, BATCH, HIDDEN), x), rng.random((steps, BATCH, 1)) < 0.25


def _step(chain, weights, carry, now):
    carries, fed_back = carry
    x, flag, key = now
    signal = x + fed_back / 2 if chain.has_feedback else x
    signals = []
    following = []
    for i, name in enumerate(chain.parts):
        if chain.has_side_branch and i == len(chain.parts) - 1:
            signal = x
        new, signal = PARTS[name].step(carries[i], Now(signal, weights[i], flag, key))
        following.append(new)
        signals.append(signal)
    return (following, signal), signals[-1] + signals[0] / 2


def _run(chain, flags, weights, states, x):
    time = len(x)
    step = partial(_step, chain, weights)
    step = jax.checkpoint(step) if chain.has_checkpoint else step
    carries = [PARTS[name].first(h, time) for name, h in zip(chain.parts, states, strict=True)]
    carry = carries, states[0]
    inputs = x, flags, jax.random.split(jax.random.key(0), time)
    if chain.loop == "fori_loop":

        def body(i, state):
            carry, y = step(state[0], [jnp.asarray(array)[i] for array in inputs])
            return carry, state[1].at[i].set(y)

        carry, y = lax.fori_loop(0, time, body, (carry, jnp.zeros_like(x)))
    else:
        unroll = 4 if chain.loop == "unrolled" else 1
        carry, y = lax.scan(step, carry, inputs, reverse=chain.loop == "reversed", unroll=unroll)
    return [y, *filter(is_float, jax.tree.leaves(carry[0]))]


def build(chain):
    def function(floats, flags):
        run = partial(_run, chain, flags)
        if chain.mapped:
            run = jax.vmap(run, (0, None, None) if chain.mapped == "weights" else (None, None, 0))
        return run(*floats)

    return function
