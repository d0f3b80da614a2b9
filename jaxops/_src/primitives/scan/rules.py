"""The three primitives, which give a scan a fused backward pass and derivatives of every order.

The JVP of `forward` is the linear `tangent`, which transposes to `backward`, and that back to
`tangent`. The JVPs of those two differentiate their forms in derivatives.py, which bind `forward`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive, aval_of, push_forward
from jaxops._src.core.sharding import Split, local_shape, on_each_shard, summed_axes
from jaxops._src.primitives.scan import derivatives, ffi, xla_form
from jaxops._src.primitives.scan.operands import Point, Terms, Time


def run_scan(terms: Terms, time: Time, caller: Caller) -> Array:
    return _forward(terms, caller=caller, time=time)[0]


class _Linearized(NamedTuple):
    point: Point
    linear: Any  # for `tangent`, Terms; for `backward`, the cotangent of h


def _like(operand: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(aval_of(operand).shape, aval_of(operand).dtype)


def _for_each_example(arrays: Any, size: int) -> Any:
    """All but an `a`, which may stay shared."""
    if isinstance(arrays, Terms | Point):
        return type(arrays)(arrays.a, *_for_each_example(arrays[1:], size))
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (size, *array.shape[1:])), arrays)


def _transposed(
    point: Point, terms: Terms, dh: Array, **params: Any
) -> Iterator[tuple[Any, Array]]:
    """The cotangents of those `terms` that are undefined."""
    a, _, initial = (_like(term) if ad.is_undefined_primal(term) else None for term in terms)
    if a is None:
        point = Point(point.a, None, None)
    elif a.shape != dh.shape:  # Other devices may have more of this sum.
        a = a.update(dtype=accumulation_dtype(a.dtype))
    wanted = Terms(a, _like(dh), initial)
    gradients = _backward(_Linearized(point, dh), wanted=wanted, **params)
    for term, gradient in zip(
        terms, jax.tree.unflatten(jax.tree.structure(wanted), gradients), strict=True
    ):
        if ad.is_undefined_primal(term):
            yield term, gradient.astype(term.aval.dtype)


class _Scan(Primitive):
    steps: Callable[[Any], Any]  # (operands): an array with the shape and the dtype of h

    def dtype(self, operands: Any) -> np.dtype:
        dtype = self.steps(operands).dtype
        return np.finfo(dtype).dtype if dtype.kind == "c" else dtype

    def why_no_kernel(self, operands: Any, **_: Any) -> str | None:
        rank = self.steps(operands).ndim
        return (
            f"the kernels take {ffi.MOST_AXES} axes, got {rank}" if rank > ffi.MOST_AXES else None
        )

    def why_slower(self, operands: Any, platform: str, **params: Any) -> str | None:
        count, most = self.steps(operands).shape[params["time"].axis], xla_form.FEW_STEPS
        return f"XLA fuses up to {most} steps" if isinstance(count, int) and count <= most else None

    def results(self, operands: Any, **_: Any) -> list[ShapeDtypeStruct]:
        return [_like(self.steps(operands))]

    def batch(self, operands: Any, /, size: int, **params: Any) -> list[Array]:
        if wanted := params.get("wanted"):
            params["wanted"] = jax.tree.map(
                lambda one: one.update(shape=(size, *one.shape)), wanted
            )
        if isinstance(operands, Terms):
            return self(_for_each_example(operands, size), **params)
        return self(_Linearized(*(_for_each_example(part, size) for part in operands)), **params)

    def on_shards(
        self, operands: Any, split: Split, *, caller: Caller, **params: Any
    ) -> list[Array]:
        def spec(array: Any) -> jax.P:
            return split.spec(array.shape)

        def part(whole: ShapeDtypeStruct) -> ShapeDtypeStruct:
            return whole.update(shape=local_shape(whole.shape, spec(whole)))

        def compute(operands: Any) -> list[Array]:
            own = {"wanted": jax.tree.map(part, params["wanted"])} if "wanted" in params else {}
            parts = zip(self(operands, caller=caller, **params | own), results, strict=True)
            return [lax.psum(one, summed_axes(specs, result)) for one, result in parts]

        specs, results = jax.tree.map(spec, (operands, self.results(operands, **params)))
        return on_each_shard(compute, operands, specs, results)


class _Forward(_Scan):
    name = "jaxops_scan_forward"
    steps = staticmethod(lambda terms: terms.b)

    def compute(self, terms: Terms, *, native: bool, time: Time) -> list[Array]:
        return [terms.b if terms.b.size == 0 else (ffi if native else xla_form).scan(terms, time)]

    def jvp(self, terms: Terms, tangents: Terms, **params: Any) -> tuple[list[Array], list[Array]]:
        (h,) = self(terms, **params)
        point = (
            Point(terms.a, None, None) if tangents.a is None else Point(terms.a, h, terms.initial)
        )
        tangents = tangents._replace(b=jnp.zeros_like(h)) if tangents.b is None else tangents
        return [h], _tangent(_Linearized(point, tangents), **params)

    def transpose(self, terms: Terms, dh: Array, **params: Any) -> Iterator[tuple[Any, Array]]:
        if ad.is_undefined_primal(terms.a):
            raise ValueError(f"{params['caller'].op}: it is linear in b and initial, but not in a")
        return _transposed(Point(terms.a, None, None), terms, dh, **params)


class _Linear(_Scan):
    plain: Callable[..., list[Array]]  # (scan, operands): the results, from calls of `scan`

    def compute(self, operands: _Linearized, *, native: bool, **params: Any) -> list[Array]:
        if self.steps(operands).size == 0:
            return [jnp.zeros_like(result) for result in self.results(operands, **params)]
        return self.plain((ffi if native else xla_form).scan, operands, **params)

    def jvp(
        self, operands: _Linearized, tangents: _Linearized, *, caller: Caller, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        plain = functools.partial(self.plain, functools.partial(run_scan, caller=caller), **params)
        return self(operands, caller=caller, **params), push_forward(plain, operands, tangents)


class _Tangent(_Linear):
    name = "jaxops_scan_tangent"
    steps = staticmethod(lambda operands: operands.linear.b)

    def plain(self, scan: derivatives.Scan, operands: _Linearized, *, time: Time) -> list[Array]:
        return [derivatives.tangent(scan, *operands, time)]

    def transpose(
        self, operands: _Linearized, dh: Array, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        return _transposed(*operands, dh, **params)


class _Backward(_Linear):
    """Gives the gradients that `wanted` has the shapes of."""

    name = "jaxops_scan_backward"
    steps = staticmethod(lambda operands: operands.linear)

    def results(self, operands: _Linearized, **params: Any) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(params["wanted"])

    def plain(self, scan: derivatives.Scan, operands: _Linearized, **params: Any) -> list[Array]:
        return jax.tree.leaves(derivatives.gradients(scan, *operands, **params))

    def compute(self, operands: _Linearized, *, native: bool, **params: Any) -> list[Array]:
        if native and operands.linear.size != 0:
            return jax.tree.leaves(ffi.gradients(*operands, **params))
        return super().compute(operands, native=False, **params)

    def transpose(
        self, operands: _Linearized, *tangents: Array, wanted: Terms, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        terms = jax.tree.unflatten(jax.tree.structure(wanted), tangents)
        yield operands.linear, _tangent(operands._replace(linear=terms), **params)[0]


_forward, _tangent, _backward = _Forward(), _Tangent(), _Backward()
