"""A scan's `forward`, and its `tangent` and `backward` as in core/derivatives.py.

The plain forms of the last two, in derivatives.py, are scans again. So the JVPs bind `forward`, and
every order runs on the kernels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from jaxops._src.core.derivatives import (
    Backward,
    Cotangents,
    Linear,
    Linearized,
    LinearPrimitive,
    Tangent,
    Transposed,
    shape_and_dtype,
    undefined_shapes,
)
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.scan import derivatives, ffi, xla_form
from jaxops._src.primitives.scan.operands import Point, Terms, Time

_Tree = TypeVar("_Tree")
_TangentOperands = Linearized[Point, Terms]
_BackwardOperands = Linearized[Point, Cotangents]


def run_scan(terms: Terms, time: Time, caller: Caller) -> list[Array]:
    """h, and the last state if `time` asks for it."""
    return _forward(terms, caller=caller, time=time)


def with_cuts(terms: Terms, cuts: Array, time: Time) -> Terms:
    """The steps at which `cuts` is true start from zero. It has every step, and the terms' rank."""
    a = jnp.where(cuts, 0, terms.a)
    initial = None if terms.initial is None else jnp.where(time.first(cuts), 0, terms.initial)
    return Terms(a, terms.b, initial, cuts)


def _for_each_example(operands: _Tree, size: int) -> _Tree:
    """Broadcasts the first axis of all but an `a`, which may stay shared."""

    def broadcast(node: Terms | Point | Array) -> Terms | Point | Array:
        if isinstance(node, Terms | Point):
            return type(node)(node.a, *jax.tree.map(broadcast, node[1:]))
        return jnp.broadcast_to(node, (size, *node.shape[1:]))

    return jax.tree.map(broadcast, operands, is_leaf=lambda node: isinstance(node, Terms | Point))


def _with_whole_time(split: Split, time: Time) -> Split:
    batch = [()] * -time.axis + list(split.batch)
    batch[time.axis] = ()
    return dataclasses.replace(split, batch=tuple(batch))


def _pull_back(point: Point, terms: Terms, *cotangents: Array, **params: Any) -> Transposed:
    """The cotangents of those `terms` that are undefined. The kernel always gives that of `b`."""
    dh = cotangents[0]
    wanted = undefined_shapes(terms)._replace(b=shape_and_dtype(dh))
    if wanted.a is None:
        point = point._replace(h=None, initial=None)
    elif wanted.a.shape != dh.shape:  # It is a sum, whose terms are multiplied in its dtype.
        wanted = wanted._replace(a=wanted.a.update(dtype=accumulation_dtype(wanted.a.dtype)))
    return _backward.pull_back(Linearized(point, terms), cotangents, wanted=wanted, **params)


class _Scan(Primitive):
    steps: Callable[..., Array]  # (operands): an array with the shape and the dtype of h

    def dtype(self, operands: Terms | Linearized) -> np.dtype:
        dtype = self.steps(operands).dtype
        return np.finfo(dtype).dtype if dtype.kind == "c" else dtype

    def why_no_kernel(self, operands: Terms | Linearized, **params: Any) -> str | None:
        rank = self.steps(operands).ndim
        if rank > ffi.MOST_AXES:
            return f"the kernels take {ffi.MOST_AXES} axes, got {rank}"
        return None

    def why_slower(self, operands: Terms | Linearized, platform: str, **params: Any) -> str | None:
        count = self.steps(operands).shape[params["time"].axis]
        if isinstance(count, int) and count <= xla_form.FEW_STEPS:
            return f"XLA fuses up to {xla_form.FEW_STEPS} steps"
        return None


class _GivesSteps(_Scan):
    """Its results are like h and its last step, so no shard has a part of a sum."""

    def results(self, operands: Terms | Linearized, *, time: Time) -> list[ShapeDtypeStruct]:
        steps = self.steps(operands)
        last = [time.state_like(steps)] if time.gives_last else []
        return [shape_and_dtype(steps), *last]

    def batch(self, operands: Terms | Linearized, /, size: int, **params: Any) -> list[Array]:
        return self(_for_each_example(operands, size), **params)

    def on_shards(self, operands: Terms | Linearized, split: Split, **params: Any) -> OnShards:
        split = _with_whole_time(split, params["time"])
        specs = jax.tree.map(lambda array: split.spec(array.shape), operands)
        results = [split.spec(like.shape) for like in self.results(operands, time=params["time"])]
        return OnShards(functools.partial(self, **params), specs, results)


class _Forward(_GivesSteps):
    name = "jaxops_scan_forward"
    steps = staticmethod(lambda terms: terms.b)

    def compute(self, terms: Terms, *, native: bool, time: Time) -> list[Array]:
        if terms.b.size == 0:
            return [jnp.zeros_like(result) for result in self.results(terms, time=time)]
        return (ffi if native else xla_form).scan(terms, time)

    def jvp(self, terms: Terms, tangents: Terms, **params: Any) -> tuple[list[Array], list[Array]]:
        results = self(terms, **params)
        h = results[0]
        if tangents.a is None:
            point = Point(terms.a, None, None, terms.cuts)
        else:
            point = Point(terms.a, h, terms.initial, terms.cuts)
        if tangents.b is None:
            tangents = tangents._replace(b=jnp.zeros_like(h))
        return results, _tangent(Linearized(point, tangents), **params)

    def transpose(self, terms: Terms, *cotangents: Array, **params: Any) -> Transposed:
        if ad.is_undefined_primal(terms.a):
            raise ValueError(f"{params['caller'].op}: it is linear in b and initial, but not in a")
        return _pull_back(Point(terms.a, None, None, terms.cuts), terms, *cotangents, **params)


class _Derivative(_Scan, LinearPrimitive[Point, Linear]):
    """Its `plain` also takes `scan`, which runs the scans that it is made of."""

    def compute(
        self, operands: Linearized[Point, Linear], *, native: bool, **params: Any
    ) -> list[Array]:
        if self.steps(operands).size == 0:
            return [jnp.zeros_like(result) for result in self.results(operands, **params)]
        return self.plain(operands, scan=(ffi if native else xla_form).scan, **params)

    def differentiable(
        self, operands: Linearized[Point, Linear], *, caller: Caller, **params: Any
    ) -> list[Array]:
        return self.plain(operands, scan=functools.partial(run_scan, caller=caller), **params)


class _Tangent(_GivesSteps, _Derivative[Terms], Tangent[Point, Terms]):
    name = "jaxops_scan_tangent"
    steps = staticmethod(lambda operands: operands.linear.b)

    def plain(
        self, operands: _TangentOperands, *, scan: derivatives.Scan, time: Time
    ) -> list[Array]:
        return derivatives.tangent(scan, operands.residuals, operands.linear, time)

    def transpose(
        self, operands: _TangentOperands, *cotangents: Array, **params: Any
    ) -> Transposed:
        return _pull_back(operands.residuals, operands.linear, *cotangents, **params)


class _Backward(_Derivative[Cotangents], Backward[Point, Terms]):
    name = "jaxops_scan_backward"
    steps = staticmethod(lambda operands: operands.linear[0])

    def plain(
        self, operands: _BackwardOperands, *, scan: derivatives.Scan, wanted: Terms, time: Time
    ) -> list[Array]:
        return jax.tree.leaves(derivatives.gradients(scan, *operands, wanted, time))

    def compute(self, operands: _BackwardOperands, *, native: bool, **params: Any) -> list[Array]:
        if native and self.steps(operands).size != 0:
            return jax.tree.leaves(ffi.gradients(*operands, **params))
        return super().compute(operands, native=False, **params)

    def batch(self, operands: _BackwardOperands, /, size: int, **params: Any) -> list[Array]:
        return super().batch(_for_each_example(operands, size), size, **params)

    def on_shards(self, operands: _BackwardOperands, split: Split, **params: Any) -> OnShards:
        return super().on_shards(operands, _with_whole_time(split, params["time"]), **params)


_forward = _Forward()
_tangent = _Tangent()
_backward = _Backward(_tangent)
