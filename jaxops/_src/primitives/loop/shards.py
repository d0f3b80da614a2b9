"""A loop kernel on a mesh: each device runs its own examples, and they add up their shares."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax

from jaxops._src.core import auto_axes
from jaxops._src.core.derivatives import shape_and_dtype
from jaxops._src.core.graph import Value
from jaxops._src.core.sharding import Axes, OnShards, Split, first_index, merged, spec_of
from jaxops._src.primitives.loop import ffi
from jaxops._src.primitives.loop.plan import Plan, check_gain, quickest_plan
from jaxops._src.primitives.loop.reading.examples import Dimension
from jaxops._src.primitives.loop.refusal import NoKernelError
from jaxops._src.primitives.loop.writing.numbers import is_key


def run_on_auto_axes(
    plan: Plan, operands: Sequence[Array], fallback: Sequence[Array], devices: Sequence[jax.Device]
) -> list[Array]:
    """The loop's results: `fallback`, where the kernel cannot be divided or would lose to XLA."""
    divided = _Divided(plan)
    return divided.run(operands, fallback, devices, divided.gains)


def run_round(plan: Plan, operands: Sequence[Array], devices: Sequence[jax.Device]) -> list[Array]:
    """A round has no form of XLA's. Where it cannot be divided, each device runs all of it."""
    divided = _Divided(plan)
    return divided.run(operands, ffi.run_plan(divided.plan({}), operands), devices, lambda _: True)


def _raw(arrays: Sequence[Array]) -> list[Array]:
    """Keys as their bits."""
    return [jax.random.key_data(array) if is_key(array.dtype) else array for array in arrays]


def _typed(arrays: Sequence[Array], values: Sequence[Value]) -> list[Array]:
    wrap = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
    pairs = zip(arrays, values, strict=True)
    return [wrap(array) if is_key(value.aval.dtype) else array for array, value in pairs]


class _Divided:
    """A loop's plans, for each way of dividing its examples."""

    def __init__(self, plan: Plan) -> None:
        self._program = plan.program
        self._examples = dataclasses.replace(plan.examples, shards={})
        self._plans = {plan.examples.shard_counts: plan}

    def run(
        self,
        operands: Sequence[Array],
        fallback: Sequence[Array],
        devices: Sequence[jax.Device],
        gains: Callable[[Split], bool],
    ) -> list[Array]:
        arguments, fallback = _raw(ffi.arguments_of(self._program, operands)), _raw(fallback)
        types, result_types = jax.tree.map(shape_and_dtype, (arguments, fallback))
        call = auto_axes.Call(types, result_types, self.on_shards, gains=gains)
        results = auto_axes.run(call, arguments, fallback, devices)
        return _typed(results, self._program.kernel.results)

    def plan(self, shards: dict[Dimension, int]) -> Plan:
        examples = dataclasses.replace(self._examples, shards=shards)
        if examples.shard_counts not in self._plans:
            self._plans[examples.shard_counts] = quickest_plan(self._program, examples)
        return self._plans[examples.shard_counts]

    def _axes(self, split: Split) -> dict[Dimension, Axes]:
        """The examples' dimensions are the batch."""
        examples = self._examples
        pairs = zip(examples.tiles, split.batch, strict=False)
        return {one: split.dividing(axes, examples.count_along(one)) for one, axes in pairs}

    def _plan(self, split: Split) -> Plan:
        axes = self._axes(split)
        return self.plan({one: split.devices(axes[one]) for one in axes if axes[one]})

    def gains(self, split: Split) -> bool:
        try:
            plan = self._plan(split)
            check_gain(plan.microseconds(), plan)
        except NoKernelError:
            return False
        return True

    def on_shards(self, split: Split) -> OnShards:
        kernel, examples = self._program.kernel, self._examples
        axes = self._axes(split)

        def spec(value: Value) -> jax.P:
            dimensions = map(examples.axes_of(value).get, range(value.aval.ndim))
            return spec_of(*(axes[one] if one else () for one in dimensions))

        def across_shards(value: Value, share: Array) -> Array:
            return lax.psum(share, merged(axes[one] for one in examples.shares_of(value)))

        def on_one_shard(arguments: list[Array]) -> list[Array]:
            plan = self._plan(split)
            starts = [
                first_index(axes[one], one.size // split.devices(axes[one]), np.int32)
                for one in plan.examples.shards
            ]
            given = _typed(arguments, kernel.arguments) + starts
            return _raw(ffi.run_kernel(plan, given, across_shards))

        return OnShards(on_one_shard, [*map(spec, kernel.arguments)], [*map(spec, kernel.results)])
