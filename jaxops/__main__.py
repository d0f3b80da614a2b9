"""`python -m jaxops`: what is installed, what each op runs on, and whether it works."""

import functools
import platform
import sys
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxops
from jaxops._src.core import native

_X = np.array([[1], [10], [100]], np.float32)
_IDS = [2, 0, 2]


def _unit(w_ih: list[float], w_hh: float = 0) -> list[list[jaxops.RNNWeights]]:
    return [[jaxops.RNNWeights([w_ih], [[w_hh] * len(w_ih)])]]


# For each op: a call on _X, its result, and the gradient of that result's sum.
_CHECKS: dict[str, tuple[Callable[..., Any], list[float], list[float]]] = {
    "embedding": (lambda op, x: op(x, _IDS), [100, 1, 100], [1, 0, 2]),
    "embedding_bag": (lambda op, x: op(x, _IDS, [0, 2]), [50.5, 100], [0.5, 0, 1.5]),
    "renorm_rows": (lambda op, x: op(x, [0, 1], 5.0), [1, 5, 100], [1, 1, 1]),
    "index_select": (lambda op, x: op(x, [-1, 0]), [100, 1], [1, 0, 1]),
    "index_add": (lambda op, x: op(x, _IDS, x), [11, 10, 201], [2, 2, 2]),
    "index_update": (lambda op, x: op(x, _IDS, x), [10, 10, 100], [0, 2, 1]),
    "segment_sum": (lambda op, x: op(x, _IDS), [10, 0, 101], [1, 1, 1]),
    "segment_mean": (lambda op, x: op(x, _IDS), [10, 0, 50.5], [0.5, 1, 0.5]),
    "segment_max": (lambda op, x: op(x, _IDS, fill_value=0), [10, 0, 100], [0, 1, 1]),
    "segment_min": (lambda op, x: op(x, _IDS, fill_value=0), [10, 0, 1], [1, 1, 0]),
    "segment_softmax": (lambda op, x: op(x, _IDS), [0, 1, 1], [0, 0, 0]),
    "gather_reduce": (lambda op, x: op(x, _IDS, [0, 0, 1], 2), [101, 100], [1, 0, 2]),
    "segment_logsumexp": (lambda op, x: op(x, [1, 0, 1]), [10, 100], [0, 1, 1]),
    "segment_var": (lambda op, x: op(x, [0, 0, 1]), [20.25, 0], [-4.5, 4.5, 0]),
    "gather_dot": (lambda op, x: op(x, x, _IDS, [0, 0, 1]), [100, 1, 1000], [102, 100, 11]),
    "gather_attention": (
        lambda op, x: op(0 * x[:2, None], x[:, None], x[:, None], _IDS, [0, 0, 1]),
        [50.5, 100],
        [0.5, 0, 1.5],
    ),
    "group": (lambda op, x: x[op(x[:, 0].astype(np.int32) % 4, 3).order][:1], [100], [0, 0, 1]),
    "repeat_interleave": (lambda op, x: op(x, _IDS), [1, 1, 100, 100], [2, 0, 2]),
    "add": (lambda op, x: op(x, x.T)[0], [2, 11, 101], [4, 1, 1]),
    "subtract": (lambda op, x: op(x, x.T)[0], [0, -9, -99], [2, -1, -1]),
    "multiply": (lambda op, x: op(x, x.T)[0], [1, 10, 100], [112, 1, 1]),
    "divide": (lambda op, x: op(x, x.T)[0], [1, 0.1, 0.01], [0.11, -0.01, -0.0001]),
    # These count the steps, go half of the way to 1 at each, and sum x.
    "lstm": (lambda op, x: op(x, _unit([99] * 4))[1].c, [3], [0, 0, 0]),
    "gru": (lambda op, x: op(x, _unit([0, 0, 99]))[0], [0.5, 0.75, 0.875], [0, 0, 0]),
    "rnn": (lambda op, x: op(x, _unit([1], 1), nonlinearity="relu")[0], [1, 11, 111], [3, 2, 1]),
    "scan_cell": (
        lambda op, x: op(lambda _, i, p: (i[0] + p[0],), x[None], [[2.0]], (np.zeros((1, 1)),))[0],
        [1, 12, 124],
        [7, 3, 1],
    ),
    "linear_scan": (lambda op, x: op(2, x), [1, 12, 124], [7, 3, 1]),
}


def _describe_build() -> str:
    module = native.cuda.module
    if module is None:
        return f"none: {native.cuda.problem}"
    cuda, ffi = (".".join(map(str, v)) for v in (module.cuda_version, module.ffi_version))
    return f"architectures {module.architectures}, CUDA {cuda}, XLA FFI {ffi}"


def _describe_cpu_build() -> str:
    module = native.cpu.module
    return (
        f"none: {native.cpu.problem}"
        if module is None
        else f"{native.SIMD_LEVELS[module.best_level]} on this processor"
    )


def _why_not_native(op: str = "") -> str | None:
    name, compiles = native.default_platform(), op == "scan_cell"
    if compiles and name != "cuda":
        return "they have kernels only for CUDA"
    return native.why_no_kernel(name, None) or native.problem_on(name, compiles=compiles)


def _check(name: str) -> tuple[str, str | None]:
    """The implementation in the lowered program, and what went wrong, if anything."""
    call, *expected = _CHECKS[name]

    # The default would leave so small a broadcast to XLA, and its kernel unchecked.
    op = functools.partial(
        getattr(jaxops, name),
        implementation="xla" if _why_not_native(name) else "native",
    )

    def value_and_gradient(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, vjp = jax.vjp(lambda x: call(op, x), x)
        return out.ravel(), vjp(np.ones(out.shape, out.dtype))[0].ravel()

    try:
        lowered = jax.jit(value_and_gradient).lower(_X)
        actual = [np.asarray(array) for array in lowered.compile()(_X)]
    except Exception as error:  # The report is most needed when something is broken.
        return "?", f"{type(error).__name__}: {error}"
    is_native = any(target in lowered.as_text() for target in native.TARGETS)
    is_right = all(np.allclose(a, b, atol=1e-5) for a, b in zip(actual, expected, strict=True))
    return "native" if is_native else "xla", None if is_right else f"{actual} is not {expected}"


def report() -> bool:
    """Prints the report, and returns whether every check passed."""
    print(f"jaxops {jaxops.__version__}, in {jaxops.__path__[0]}")
    print(f"jax {jax.__version__}, jaxlib {jaxlib.__version__}, numpy {np.__version__}, ", end="")
    print(f"Python {platform.python_version()}")
    print("Devices:", ", ".join(f"{device} ({device.device_kind})" for device in jax.devices()))
    print(f"CUDA module: {_describe_build()}")
    print(f"CPU module: {_describe_cpu_build()}")
    if jax.default_backend() == "cpu":
        print("For an NVIDIA GPU, JAX needs its CUDA plugin: the extra `cuda13` or `cuda12`.")
    if reason := _why_not_native():
        print(f"The ops use their XLA forms, because {reason}.")
    elif reason := _why_not_native("scan_cell"):
        print(f"Users' cells run as a scan, because {reason}.")
    print("On a mesh: the kernels in shard_map and on Explicit axes, the XLA forms on Auto axes.")
    print(f"Native dtypes: {', '.join(map(str, native.NATIVE_DTYPES))}")
    print(f"\n{'op':20}{'implementation':16}value and gradient, in float32")
    failures = 0
    for name in _CHECKS:
        implementation, failure = _check(name)
        print(f"{name:20}{implementation:16}{f'FAILED: {failure}' if failure else 'ok'}")
        failures += failure is not None
    print(f"\nSelf-check {f'failed for {failures} ops' if failures else 'passed'}.")
    return not failures


if __name__ == "__main__":
    sys.exit(0 if report() else 1)
