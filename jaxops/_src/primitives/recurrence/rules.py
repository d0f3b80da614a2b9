"""The three primitives, which give a layer a fused backward pass and derivatives of every order.

The JVP of `forward` is the linear `tangent`, which transposes to `backward`, and that back to
`tangent`. Only `forward` and `backward` have kernels. `tangent`, and the JVPs of the two linear
primitives, differentiate the XLA form from the layer's operands and do not read what was saved.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad, partial_eval

from jaxops._src.core import notes
from jaxops._src.core.primitive import Caller, Primitive, push_forward, shape_of
from jaxops._src.core.sharding import Split, on_each_shard
from jaxops._src.primitives.batching import (
    join_axis,
    leading_shape,
    over_leading_axes,
    split_axis,
)
from jaxops._src.primitives.recurrence import choice, passes
from jaxops._src.primitives.recurrence.layer import Bounds, Cell, Layer, Options, Saved, State
from jaxops._src.primitives.recurrence.padding import aligned
from jaxops._src.primitives.recurrence.shards import Specs
from jaxops._src.primitives.recurrence.user_cell import choice as user_choice


def run_layer(layer: Layer, options: Options, caller: Caller) -> tuple[Array, State]:
    """Returns y as [t, b, d, r], and the final state."""
    if jnp.iscomplexobj(layer.x) and caller.implementation != "native":
        notes.add(caller.op, [layer.x], notes.XLA, "there are no kernels for complex numbers")
        y, *state = passes.differentiable(layer, options)  # The saved derivatives are real.
    elif caller.implementation is None and choice.is_one_plain_step(layer, options):
        notes.add(caller.op, [layer.x], notes.XLA, "one step is the plain cell, which XLA fuses")
        y, *state = passes.plain_step(layer, options)
    else:
        y, *state = _forward(layer, caller=caller, options=options, save=False)
    return y, tuple(state)


class _Linearized(NamedTuple):
    layer: Layer
    saved: Saved
    # For `tangent`, a Layer with None for zeros. For `backward`, the cotangents of y and the state.
    linear: Any


def _structure(tree: Any) -> Any:
    return jax.tree.structure(tree)


def _levels(layer: Layer) -> int:
    """How many leading axes `vmap` has added."""
    return len(shape_of(layer.x)) - 3


def _summed_to(operand: Any, cotangent: Array) -> tuple[Any, Array]:
    """Sums over the leading axes along which `operand` was shared."""
    sizes = enumerate(zip(shape_of(operand), cotangent.shape, strict=True))
    return operand, cotangent.sum(
        [axis for axis, (own, all_) in sizes if own != all_], keepdims=True
    )


class _Recurrence(Primitive):
    """`one` computes the results for operands without leading axes."""

    one: Callable[..., list[Array]]

    def dtype(self, operands: Any) -> np.dtype:
        return jax.tree.leaves(operands)[0].dtype

    def layer(self, operands: Any) -> Layer:
        return operands.layer

    def why_no_kernel(self, operands: Any, **params: Any) -> str | None:
        return choice.why_no_kernel(self.layer(operands), params["options"])

    def why_none_on(self, platform: str, operands: Any, **params: Any) -> str | None:
        return user_choice.why_none_on(platform, self.layer(operands), params["options"])

    def needs_compiler(self, **params: Any) -> bool:
        return not isinstance(params["options"].cell, Cell)

    def needs_clusters(self, **params: Any) -> bool:
        return self.needs_compiler(**params) and params["options"].cell.has_sums

    def why_slower(self, operands: Any, platform: str, **params: Any) -> str | None:
        layer, options = self.layer(operands), params["options"]
        if platform == "cpu":
            return choice.why_slower_on_cpu(layer, options)
        return choice.why_slower(layer, options, trains=params.get("save", True))

    def compute(self, operands: Any, **params: Any) -> list[Array]:
        one = functools.partial(self.one, **params)
        return over_leading_axes(one, operands, _levels(self.layer(operands)))

    def batch(self, operands: Any, /, size: int, **params: Any) -> list[Array]:
        return self(operands, **params)

    def with_leading_axes(self, operands: Any, arrays: Any) -> list[ShapeDtypeStruct]:
        levels = _levels(self.layer(operands))
        leading = leading_shape(operands, levels)
        return [
            ShapeDtypeStruct((*leading, *array.shape[levels:]), array.dtype)
            for array in jax.tree.leaves(arrays)
        ]


def _saved_shapes(layer: Layer, options: Options, save: bool = True) -> Saved:
    def steps(*sizes: int, dtype: Any = layer.x.dtype) -> Any:
        return ShapeDtypeStruct((*layer.x.shape[:-1], directions, *sizes), dtype)

    (directions, recurring), hidden = layer.w_hh.shape[-4:-2], aligned(layer.hidden)
    dtype = layer.x.dtype if isinstance(options.cell, Cell) else layer.wide
    slopes, links = (
        steps(hidden, n, dtype=dtype) if n else None
        for n in (options.cell.saved if save else (0, 0))
    )
    outputs = directions if isinstance(options.cell, Cell) else 1 + options.cell.others
    y: Any = ShapeDtypeStruct((*layer.x.shape[:-1], outputs, recurring), layer.x.dtype)
    return Saved(y, slopes, links, None if layer.w_hr is None else steps(hidden))


class _Forward(_Recurrence):
    """Gives y, the final state and, with `save`, the rest of Saved."""

    name = "jaxops_recurrence_forward"

    def layer(self, operands: Layer) -> Layer:
        return operands

    def results(self, layer: Layer, *, options: Options, save: bool) -> list[ShapeDtypeStruct]:
        saved = _saved_shapes(layer, options, save)
        return self.with_leading_axes(layer, [saved.y, layer.state, saved[1:] if save else None])

    def one(self, layer: Layer, *, options: Options, native: bool, save: bool) -> list[Array]:
        y, state, saved = passes.forward(layer, options, native=native, save=save)
        return jax.tree.leaves([y, state, saved and saved[1:]])

    def on_shards(self, layer: Layer, split: Split, **params: Any) -> list[Array]:
        specs, run = Specs(split, layer, params["options"]), functools.partial(self, **params)
        results = self.results(layer, options=params["options"], save=params["save"])
        return on_each_shard(
            run, layer, specs.layer(layer), specs.outputs(results, len(layer.state))
        )

    def batch(self, layer: Layer, /, size: int, **params: Any) -> list[Array]:
        """Examples that share all weights become one batch, so their gradients are never apart."""
        weights = layer.floats()._replace(x=None, state=None)  # type: ignore[arg-type]
        if any(array.shape[0] != 1 for array in jax.tree.leaves(weights)):
            return self(layer, **params)
        x, state, (lengths, resets) = jax.tree.map(
            lambda array: jnp.broadcast_to(array, (size, *array.shape[1:])),
            (layer.x, layer.state, layer.bounds),
        )
        levels, each = _levels(layer) - 1, state[0].shape[-2]
        steps_axis, state_axis = levels + 1 - params["options"].time_axis, levels + 1
        joined = jax.tree.map(lambda array: array[0], weights)._replace(
            x=join_axis(x, steps_axis),
            state=join_axis(state, state_axis),
            bounds=Bounds(join_axis(lengths, levels), join_axis(resets, steps_axis)),
        )
        if split := params["caller"].split:
            entries = split.batch[0] + split.entries
            params["caller"] = params["caller"].resplit(batch=split.batch[1:], entries=entries)
        return [
            split_axis(result, state_axis if 0 < i <= len(state) else steps_axis, size, each)
            for i, result in enumerate(self(joined, **params))
        ]

    def jvp(
        self, layer: Layer, tangents: Layer, *, save: bool, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        results, count = self(layer, save=True, **params), 1 + len(layer.state)
        structure = _structure(_saved_shapes(layer, params["options"]))
        saved = structure.unflatten([results[0], *results[count:]])
        derivatives = _tangent(_Linearized(layer, saved, tangents), **params)
        return results if save else results[:count], derivatives


class _Linear(_Recurrence):
    """`plain` computes the same as `one`, in a way that JAX can differentiate."""

    plain: Callable[..., list[Array]]

    def jvp(
        self, operands: _Linearized, tangents: _Linearized, *, caller: Caller, options: Options
    ) -> tuple[list[Array], list[Array]]:
        def plain(operands: _Linearized) -> list[Array]:
            one = functools.partial(self.plain, options=options)
            return over_leading_axes(one, operands, _levels(operands.layer))

        return self(operands, caller=caller, options=options), push_forward(
            plain, operands, tangents
        )


class _Tangent(_Linear):
    """Gives the tangents of y and the final state."""

    name = "jaxops_recurrence_tangent"
    why_plain = "forward mode differentiates a scan"

    def results(self, operands: _Linearized, *, options: Options) -> list[ShapeDtypeStruct]:
        return self.with_leading_axes(operands, [operands.saved.y, operands.layer.state])

    def plain(self, operands: _Linearized, *, options: Options) -> list[Array]:
        function = functools.partial(passes.differentiable, options=options)
        return push_forward(function, operands.layer, operands.linear)

    def one(self, operands: _Linearized, *, options: Options, native: bool) -> list[Array]:
        return self.plain(operands, options=options)

    def transpose(
        self, operands: _Linearized, *cotangents: Array, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        gradients = _backward(operands._replace(linear=cotangents), **params)
        structure = _structure(operands.layer.floats())
        tangents = structure.flatten_up_to(operands.linear.floats())
        for tangent, gradient in zip(tangents, gradients, strict=True):
            if ad.is_undefined_primal(tangent):
                yield _summed_to(tangent, gradient)


class _Backward(_Linear):
    """Gives the gradients of all the layer's arrays but its bounds."""

    name = "jaxops_recurrence_backward"

    def results(self, operands: _Linearized, *, options: Options) -> list[ShapeDtypeStruct]:
        layer = operands.layer.floats()
        if options.is_one_part:
            wide = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape, layer.wide), layer)
            layer = wide._replace(x=layer.x)
        return self.with_leading_axes(operands, layer)

    def on_shards(
        self, operands: _Linearized, split: Split, *, caller: Caller, options: Options
    ) -> list[Array]:
        layer, saved, linear = operands
        specs, wholes = Specs(split, layer, options), self.results(operands, options=options)
        structure = _structure(layer.floats())
        of_linear = tuple(specs.outputs(linear, len(layer.state)))

        def compute(operands: _Linearized) -> list[Array]:
            own = dataclasses.replace(options, is_one_part=bool(specs.sequences))
            parts = structure.unflatten(self(operands, caller=caller, options=own))
            sums = lax.psum(parts._replace(x=None, state=None), specs.sequences)
            gradients = jax.tree.leaves(sums._replace(x=parts.x, state=parts.state))
            return [one.astype(whole.dtype) for one, whole in zip(gradients, wholes, strict=True)]

        given = _Linearized(specs.layer(layer), specs.steps(saved), of_linear)
        results = jax.tree.leaves(specs.layer(structure.unflatten(wholes)))
        return on_each_shard(compute, operands, given, results)

    def compute_partitioned(self, operands: _Linearized, *, options: Options) -> list[Array]:
        options = dataclasses.replace(options, is_partitioned=True)
        return self.compute(operands, native=False, options=options)

    def one(self, operands: _Linearized, *, options: Options, native: bool) -> list[Array]:
        layer, saved, (dy, *d_state) = operands
        gradients = passes.backward(layer, saved, dy, tuple(d_state), options, native=native)
        return jax.tree.leaves(gradients)

    def plain(self, operands: _Linearized, *, options: Options) -> list[Array]:
        def function(floats: Layer) -> list[Array]:
            return passes.differentiable(floats._replace(bounds=operands.layer.bounds), options)

        _, pull_back = jax.vjp(function, operands.layer.floats())
        return jax.tree.leaves(pull_back(list(operands.linear)))

    def transpose(
        self, operands: _Linearized, *tangents: Array, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        structure = _structure(operands.layer.floats())
        results = _tangent(operands._replace(linear=structure.unflatten(tangents)), **params)
        for cotangent, result in zip(operands.linear, results, strict=True):
            if ad.is_undefined_primal(cotangent):
                yield _summed_to(cotangent, result)


def _drop_unused_residuals(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """As in the first pass of `jax.checkpoint`. JAX's versions differ in `rest`."""
    equation = rest[-1]
    count = 1 + len(equation.params["tree"].unflatten(equation.invars).state)
    if not any(used[count:]):
        params = {**equation.params, "save": False}
        equation = equation.replace(outvars=equation.outvars[:count], params=params)
    return [any(used)] * len(equation.invars), equation if any(used) else None


_forward, _tangent, _backward = _Forward(), _Tangent(), _Backward()
partial_eval.dce_rules[_forward.primitive] = _drop_unused_residuals
