"""A float32 GRU as a policy: training over episodes that end, and acting a few steps at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from benchmarks.scan import cell_step
from benchmarks.workload import Call, Function, Workload, normal

ENDING, CALLS = 0.02, 256


def _ours(params: Any, h: Array, x: Array, resets: Array | None = None, **options: Any) -> Any:
    y, h = jaxops.gru(x, params, h[None], resets=resets, time_major=True, **options)
    return h[0], y


def _plain(params: Any, h: Array, x: Array, resets: Array | None = None, unroll: int = 1) -> Any:
    ((weights,),) = params

    def step(h: Array, now: Any) -> tuple[Array, Array]:
        inputs, is_reset = now
        h = h if is_reset is None else jnp.where(is_reset[:, None], 0, h)
        (h,) = cell_step("gru", weights, (h,), inputs)
        return h, h

    return lax.scan(step, h, (x @ weights.w_ih + weights.b_ih, resets), unroll=unroll)


def _arguments(time: int, batch: int, hidden: int, seed: int = 0) -> list[Any]:
    params = jaxops.init_rnn(jax.random.key(seed, impl="rbg"), "gru", hidden, hidden)
    h, x = normal((batch, hidden), seed=seed + 1), normal((time, batch, hidden), seed=seed + 2)
    return [params, h, x]


def training(time: int, batch: int, hidden: int, seeds: int | None = None) -> Call:
    def draw(seed: int) -> list[Any]:
        resets = jax.random.bernoulli(jax.random.key(seed), ENDING, (time, batch))
        return [*_arguments(time, batch, hidden, seed), resets]

    def contender(layer: Function) -> Function:
        step = jax.value_and_grad(lambda *arguments: jnp.mean(layer(*arguments)[1] ** 2), (0, 2))
        return jax.vmap(step) if seeds else step

    arguments = (
        jax.tree.map(lambda *a: jnp.stack(a), *map(draw, range(seeds))) if seeds else draw(0)
    )
    peers = [contender(partial(_plain, unroll=n)) for n in (4, 16)]
    return Call(arguments, contender(_ours), peers, None, tolerance=5e-3)


def acting(time: int, batch: int, hidden: int, **options: Any) -> Call:
    """`CALLS` steps, in calls of `time` that are each fed the last one's output."""

    def contender(layer: Function) -> Function:
        def run(params: Any, h: Array, x: Array) -> Any:
            return lax.scan(
                lambda old, _: (layer(params, *old), None), (h, x), length=CALLS // time
            )[0]

        return run

    peers = [contender(partial(_plain, unroll=n)) for n in sorted({1, time})]
    ours = contender(partial(_ours, **options))
    return Call(_arguments(time, batch, hidden), ours, peers, None, tolerance=5e-3)


ACTING = {
    "D1": (1, 256, 1.4),
    "D2": (1024, 128, 1.4),
    "D3": (1024, 512, 1.1),
    "D4": (32, 1024, 1.3),
}
STEPS = (1, 2, 4, 8, 16)


def workloads() -> list[Workload]:
    row = partial(Workload, section="policies")
    found = [
        row("P1", "128 x 64 x 128", partial(training, 128, 64, 128), 8, 11),
        row("P2", "64 x 128 x 512", partial(training, 64, 128, 512), 2.3, 3.5),
        row("P3", "128 x 256 x 256", partial(training, 128, 256, 256), 3.5, 5),
        row("P4", "128 x 32 x 128, 16 seeds", partial(training, 128, 32, 128, 16), 4.2, 6),
    ]
    for name, (batch, hidden, goal) in ACTING.items():
        for time in STEPS:
            text, build = f"{time} x {batch} x {hidden}", partial(acting, time, batch, hidden)
            found.append(row(f"{name} by {time}", text, build, 0.95, goal if time == 1 else None))
    return found
