"""Times other libraries' loops under `accelerate`: `python -m benchmarks.libraries [ROW ...]`.

A row is skipped if its library is not installed. Each has a process, so that they compile side by
side. Once all have compiled, they take turns on the GPU.
"""

import argparse
import importlib.util
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks import timing
from benchmarks.workload import Function

Wrap = Callable[[Function], Function]
# With `wrap` where a user would put `accelerate`, it gives the function and its arguments.
Program = Callable[[Wrap], tuple[Function, tuple[Array, ...]]]

# XLA may round its products to TensorFloat-32.
_TOLERANCE = 5e-3
_FIXED_STEPS = 256
_SEQUENCES, _STEPS, _STATES = 256, 1024, 16


def _lorenz_solves(rhos: Array, *, is_adaptive: bool) -> Array:
    import diffrax

    def field(t: Array, y: Array, rho: Array) -> Array:
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    fixed = {"dt0": 1 / _FIXED_STEPS, "max_steps": _FIXED_STEPS}
    adaptive = {"dt0": 1e-3, "stepsize_controller": diffrax.PIDController(rtol=1e-5, atol=1e-5)}
    solve = partial(diffrax.diffeqsolve, diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, 1.0)
    options = adaptive if is_adaptive else fixed
    return jax.vmap(lambda rho: solve(y0=jnp.array([1.0, 0, 0]), args=rho, **options).ys)(rhos)


def _solves(wrap: Wrap, *, is_adaptive: bool) -> tuple[Function, tuple[Array, ...]]:
    return wrap(partial(_lorenz_solves, is_adaptive=is_adaptive)), (jnp.linspace(0, 21, 32_768),)


def _gradient_of_solves(wrap: Wrap) -> tuple[Function, tuple[Array, ...]]:
    gradient = jax.grad(lambda rhos: _lorenz_solves(rhos, is_adaptive=False).sum())
    return wrap(gradient), (jnp.linspace(0, 21, 4096),)


def _kalman_filter(wrap: Wrap) -> tuple[Function, tuple[Array, ...]]:
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    def likelihood(dynamics: Array, seen: Array) -> Array:
        model = make_lgssm_params(
            jnp.zeros(4), jnp.eye(4), dynamics, 0.1 * jnp.eye(4), jnp.eye(2, 4), 0.5 * jnp.eye(2)
        )
        return jax.vmap(lambda one: lgssm_filter(model, one).marginal_loglik)(seen).mean()

    dynamics = 0.8 * jnp.eye(4) + 0.05 * jax.random.normal(jax.random.key(0), (4, 4))
    seen = jax.random.normal(jax.random.key(1), (_SEQUENCES, _STEPS, 2))
    return jax.value_and_grad(wrap(likelihood)), (dynamics, seen)


def _markov_chain() -> tuple[Array, ...]:
    """The transitions, the first state's probabilities, and each step's log-likelihoods."""
    transitions = jax.nn.softmax(jax.random.normal(jax.random.key(0), (_STATES, _STATES)))
    scores = jax.random.normal(jax.random.key(1), (_SEQUENCES, _STEPS, _STATES))
    return transitions, jnp.full(_STATES, 1 / _STATES), scores


def _hmm_filter(wrap: Wrap) -> tuple[Function, tuple[Array, ...]]:
    from dynamax.hidden_markov_model.inference import hmm_filter

    def likelihood(transitions: Array, first: Array, scores: Array) -> Array:
        return jax.vmap(partial(hmm_filter, first, transitions))(scores).marginal_loglik.mean()

    return jax.value_and_grad(wrap(likelihood)), _markov_chain()


def _viterbi(wrap: Wrap) -> tuple[Function, tuple[Array, ...]]:
    from dynamax.hidden_markov_model.inference import hmm_posterior_mode

    def decode(transitions: Array, first: Array, scores: Array) -> Array:
        return jax.vmap(partial(hmm_posterior_mode, first, transitions))(scores)

    return wrap(decode), _markov_chain()


class Row(NamedTuple):
    library: str
    description: str
    program: Program


_HMM = f"{_SEQUENCES} x {_STEPS:,} x {_STATES}"
ROWS = {
    "fixed": Row("diffrax", "32,768 Lorenz solves, 256 steps", partial(_solves, is_adaptive=False)),
    "gradient": Row("diffrax", "The gradient of 4,096 such solves", _gradient_of_solves),
    "adaptive": Row("diffrax", "32,768 adaptive Lorenz solves", partial(_solves, is_adaptive=True)),
    "kalman": Row("dynamax", "Kalman filter and gradient, 256 x 1,024 x 4", _kalman_filter),
    "hmm": Row("dynamax", f"HMM filter and gradient, {_HMM}", _hmm_filter),
    "viterbi": Row("dynamax", f"Viterbi, {_HMM}", _viterbi),
}


def _first_call(row: Row, wrap: Wrap) -> tuple[Callable[[], object], float]:
    """The compiled call, and the seconds until its first result."""
    function, arguments = row.program(wrap)
    call = partial(jax.jit(function), *arguments)
    start = time.perf_counter()
    jax.block_until_ready(call())
    return call, time.perf_counter() - start


def _measure(name: str, all_compiled: threading.Barrier, turn: threading.Lock) -> str:
    row = ROWS[name]
    try:
        ours, our_seconds = _first_call(row, jaxops.accelerate)
        plain, plain_seconds = _first_call(row, lambda function: function)
        timing.check(name, ours(), plain(), _TOLERANCE)
    finally:
        all_compiled.wait()
    with turn:
        before, after = (timing.wall_time(call, jax.block_until_ready) for call in (plain, ours))
    times = f"{before / 1e3:.2f} | {after / 1e3:.2f} | {before / after:.1f}"
    return (
        f"| {row.library} | {row.description} | {times} | {plain_seconds:.0f}, {our_seconds:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    names = parser.parse_args().rows or list(ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}")
    if skipped := [name for name in names if not importlib.util.find_spec(ROWS[name].library)]:
        print(f"Skipped for want of their library: {', '.join(skipped)}")
    if not (names := [name for name in names if name not in skipped]):
        return

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    print("| Library | Program | As written, ms | Accelerated, ms | Gain | First calls, s |")
    print("|---|---|--:|--:|--:|--:|")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = manager.Barrier(len(names)), manager.Lock()
        futures = [pool.submit(_measure, name, *shared) for name in names]
        for name, future in zip(names, futures, strict=True):
            failure = future.exception()
            print(f"| {name} failed: {failure!r} |" if failure else future.result(), flush=True)
    if any(future.exception() for future in futures):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
