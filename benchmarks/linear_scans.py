"""`linear_scan` along the middle axis, beside `lax.associative_scan`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from benchmarks.workload import Call, Function, Workload, normal, with_gradients


def associative(a: Array, b: Array) -> Array:
    def compose(earlier: Any, later: Any) -> Any:
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    return lax.associative_scan(compose, (jnp.broadcast_to(a, b.shape), b), axis=1)[1]


def sequential(a: Array, b: Array) -> Array:
    steps = jnp.broadcast_to(a, b.shape).swapaxes(0, 1), b.swapaxes(0, 1)
    _, h = lax.scan(lambda h, now: (now[0] * h + now[1],) * 2, jnp.zeros_like(b[:, 0]), steps)
    return h.swapaxes(0, 1)


def _exact(a: Array, b: Array) -> Array:
    wide = jnp.promote_types(b.dtype, jnp.float32)
    return associative(a.astype(wide), b.astype(wide)).astype(b.dtype)


def build(shape: tuple[int, ...], dtype: str, *, backward: bool) -> Call:
    """A complex `a` is constant in time, as in an LRU."""
    is_complex, b = dtype == "complex64", normal(shape, dtype)
    a = jax.nn.sigmoid(3 + normal(shape[2:] if is_complex else shape, seed=1)).astype(dtype)
    a = a * jnp.exp(1j * normal(a.shape, seed=2)) if is_complex else a

    def both(function: Function) -> Function:
        return with_gradients(function, 2) if backward else function

    peers = [associative, sequential][: 2 if jax.default_backend() == "cpu" else 1]
    return Call(
        [a, b, normal(shape, dtype, 3)] if backward else [a, b],
        both(partial(jaxops.linear_scan, axis=1)),
        [*map(both, peers)],
        None,
        3 * a.nbytes + 5 * b.nbytes if backward else a.nbytes + 2 * b.nbytes,
        reference=both(_exact) if dtype == "bfloat16" else None,
    )


SCANS: dict[str, tuple[Any, ...]] = {
    # The shape and the dtype; then must and goal, forward and with gradients.
    "S1": ((8, 4096, 2560), "bfloat16", (2.8, 3.7), (2.9, 3.5)),
    "S2": ((64, 1024, 512), "float32", (2.4, 3.2), (2.3, 3)),
    "S3": ((32, 4096, 256), "complex64", (2.8, 3.8), (2.8, 3.7)),
    "S4": ((1, 2**20, 16), "float32", (1.4, 3), (3, 6.5)),
    "S5": ((8192, 4096, 1), "float32", (3.3, 4.3), (4.1, 5.3)),
    # S5 with rows that are no whole vectors. It should take at most 15% longer.
    "S6": ((8192, 4089, 1), "float32", (2.9, 4.3), (3.6, 5.3)),
}


def workloads() -> list[Workload]:
    return [
        partial(Workload, section="scans")(
            f"{name} {label}",
            "{:,} x {:,} x {:,} {}".format(*shape, dtype),
            partial(build, shape, dtype, backward=label == "f+b"),
            *must_and_goal,
        )
        for name, (shape, dtype, *targets) in SCANS.items()
        for label, must_and_goal in zip(("fwd", "f+b"), targets, strict=True)
    ]
