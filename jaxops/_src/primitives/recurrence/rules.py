"""A layer's `forward`, and its `tangent` and `backward` as in core/derivatives.py.

Only `forward` and `backward` have kernels. The plain forms differentiate the XLA form from the
layer's operands, and do not read what was saved.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import JaxprEqn

from jaxops._src.core import notes
from jaxops._src.core.derivatives import Backward, Cotangents, Linearized, Tangent, only_wanted
from jaxops._src.core.primitive import Caller, Primitive, push_forward, register_dce_rule
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.batching import (
    join_axis,
    leading_shape,
    over_leading_axes,
    split_axis,
)
from jaxops._src.primitives.recurrence import choice, passes
from jaxops._src.primitives.recurrence.layer import Layer, Options, Saved, State
from jaxops._src.primitives.recurrence.padding import aligned
from jaxops._src.primitives.recurrence.shards import Specs
from jaxops._src.primitives.recurrence.sweep import Bounds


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


class _Residuals(NamedTuple):
    layer: Layer
    saved: Saved


_TangentOperands = Linearized[_Residuals, Layer]
_BackwardOperands = Linearized[_Residuals, Cotangents]  # those of y and of each state
_Operands = Layer | _TangentOperands | _BackwardOperands


def _layer_of(operands: _Operands) -> Layer:
    return operands if isinstance(operands, Layer) else operands.residuals.layer


def _levels(operands: _Operands) -> int:
    """How many leading axes `vmap` has added."""
    return _layer_of(operands).x.ndim - 3


def _for_each_example(
    function: Callable[..., list[Array]], operands: _Operands, **params: Any
) -> list[Array]:
    """`function` takes operands without leading axes."""
    return over_leading_axes(functools.partial(function, **params), operands, _levels(operands))


def _with_leading_axes(operands: _Operands, arrays: object) -> list[ShapeDtypeStruct]:
    """The shapes of a pytree of arrays, where none is shared along a leading axis."""
    levels = _levels(operands)
    leading = leading_shape(operands, levels)
    return [
        ShapeDtypeStruct((*leading, *array.shape[levels:]), array.dtype)
        for array in jax.tree.leaves(arrays)
    ]


def _saved_shapes(layer: Layer, options: Options, save: bool = True) -> Saved:
    directions, recurring = layer.w_hh.shape[-4:-2]
    hidden = aligned(layer.hidden)

    def steps(*sizes: int) -> Any:
        return ShapeDtypeStruct((*layer.x.shape[:-1], *sizes), layer.x.dtype)

    slopes, links = (
        steps(directions, hidden, count) if count else None
        for count in (options.cell.saved if save else (0, 0))
    )
    unprojected = None if layer.w_hr is None else steps(directions, hidden)
    return Saved(steps(directions, recurring), slopes, links, unprojected)


class _Recurrence(Primitive):
    """The choice between the kernels and the XLA form."""

    def dtype(self, operands: _Operands) -> np.dtype:
        return _layer_of(operands).x.dtype

    def why_no_kernel(self, operands: _Operands, **params: Any) -> str | None:
        options = params["options"]
        return choice.why_no_kernel(_layer_of(operands).size(options), options.precision)

    def why_slower(self, operands: _Operands, platform: str, **params: Any) -> str | None:
        options = params["options"]
        size = _layer_of(operands).size(options)
        if platform == "cpu":
            return choice.why_slower_on_cpu(size)
        return choice.why_slower(size, options.precision, trains=params.get("save", True))


class _Forward(_Recurrence):
    """Gives y, the final state and, with `save`, the rest of Saved."""

    name = "jaxops_recurrence_forward"

    def results(self, layer: Layer, *, options: Options, save: bool) -> list[ShapeDtypeStruct]:
        saved = _saved_shapes(layer, options, save)
        return _with_leading_axes(layer, [saved.y, layer.state, saved[1:] if save else None])

    def compute(self, layer: Layer, *, options: Options, native: bool, save: bool) -> list[Array]:
        def forward(layer: Layer) -> list[Array]:
            y, state, saved = passes.forward(layer, options, native=native, save=save)
            return jax.tree.leaves([y, state, saved and saved[1:]])

        return _for_each_example(forward, layer)

    def on_shards(self, layer: Layer, split: Split, **params: Any) -> OnShards:
        specs = Specs(split, layer, params["options"])
        results = self.results(layer, options=params["options"], save=params["save"])
        result_specs = specs.outputs(results, len(layer.state))
        bind = functools.partial(self, **params)
        return OnShards(bind, specs.layer(layer), result_specs)

    def batch(self, layer: Layer, /, size: int, **params: Any) -> list[Array]:
        """Examples that share all weights become one batch, so their gradients are never apart."""
        weights = layer.floats()._replace(x=None, state=None)  # type: ignore[arg-type]
        if any(array.shape[0] != 1 for array in jax.tree.leaves(weights)):
            return self(layer, **params)
        x, state, (lengths, resets) = jax.tree.map(
            lambda array: jnp.broadcast_to(array, (size, *array.shape[1:])),
            (layer.x, layer.state, layer.bounds),
        )
        levels = _levels(layer) - 1
        sequences = state[0].shape[-2]
        steps_axis = levels + 1 - params["options"].time_axis
        state_axis = levels + 1
        joined = jax.tree.map(lambda array: array[0], weights)._replace(
            x=join_axis(x, steps_axis),
            state=join_axis(state, state_axis),
            bounds=Bounds(join_axis(lengths, levels), join_axis(resets, steps_axis)),
        )
        if split := params["caller"].split:
            entries = split.batch[0] + split.entries
            params["caller"] = params["caller"].resplit(batch=split.batch[1:], entries=entries)
        return [
            split_axis(result, state_axis if 0 < i <= len(state) else steps_axis, size, sequences)
            for i, result in enumerate(self(joined, **params))
        ]

    def jvp(
        self, layer: Layer, tangents: Layer, *, save: bool, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        results = self(layer, save=True, **params)
        outputs = 1 + len(layer.state)
        structure = jax.tree.structure(_saved_shapes(layer, params["options"]))
        saved = jax.tree.unflatten(structure, [results[0], *results[outputs:]])
        derivatives = _tangent(Linearized(_Residuals(layer, saved), tangents), **params)
        return results if save else results[:outputs], derivatives


class _Tangent(_Recurrence, Tangent[_Residuals, Layer]):
    """Gives the tangents of y and the final state."""

    name = "jaxops_recurrence_tangent"
    why_plain = "forward mode differentiates a scan"

    def results(self, operands: _TangentOperands, *, options: Options) -> list[ShapeDtypeStruct]:
        layer, saved = operands.residuals
        return _with_leading_axes(operands, [saved.y, layer.state])

    def leading_shape(self, operands: _TangentOperands) -> tuple[int, ...]:
        return leading_shape(operands, _levels(operands))

    def plain(self, operands: _TangentOperands, *, options: Options) -> list[Array]:
        def tangent(example: _TangentOperands) -> list[Array]:
            function = functools.partial(passes.differentiable, options=options)
            return push_forward(function, example.residuals.layer, example.linear)

        return _for_each_example(tangent, operands)


class _Backward(_Recurrence, Backward[_Residuals, Layer]):
    name = "jaxops_recurrence_backward"

    def plain(self, operands: _BackwardOperands, *, options: Options, wanted: Layer) -> list[Array]:
        def gradients(example: _BackwardOperands) -> list[Array]:
            layer = example.residuals.layer

            def function(floats: Layer) -> list[Array]:
                return passes.differentiable(floats._replace(bounds=layer.bounds), options)

            _, pull_back = jax.vjp(function, layer.floats())
            return only_wanted(pull_back(list(example.linear))[0], wanted)

        return _for_each_example(gradients, operands)

    def compute(self, operands: _BackwardOperands, *, native: bool, **params: Any) -> list[Array]:
        wanted = params["wanted"]
        matrices = jax.tree.leaves([wanted.w_ih, wanted.w_hh, wanted.w_hr])
        dw_dtype = matrices[0].dtype if matrices else self.dtype(operands)

        def gradients(example: _BackwardOperands) -> list[Array]:
            (layer, saved), (dy, *d_state) = example
            every = passes.backward(
                layer, saved, dy, tuple(d_state), params["options"], dw_dtype, native=native
            )
            return only_wanted(every, wanted)

        return _for_each_example(gradients, operands)

    def compute_partitioned(
        self, operands: _BackwardOperands, *, options: Options, wanted: Layer
    ) -> list[Array]:
        options = dataclasses.replace(options, is_partitioned=True)
        return self.compute(operands, native=False, options=options, wanted=wanted)

    def specs(
        self, operands: _BackwardOperands, split: Split, *, wanted: Layer, **params: Any
    ) -> tuple[Linearized, Layer]:
        (layer, saved), cotangents = operands
        specs = Specs(split, layer, params["options"])
        of_residuals = _Residuals(specs.layer(layer), specs.steps(saved))
        of_cotangents = tuple(specs.outputs(cotangents, len(layer.state)))
        return Linearized(of_residuals, of_cotangents), specs.layer(wanted)


def _drop_unused_residuals(equation: JaxprEqn, used: list[bool]) -> JaxprEqn:
    """As in the first pass of `jax.checkpoint`."""
    outputs = 1 + len(equation.params["tree"].unflatten(equation.invars).state)
    if any(used[outputs:]):
        return equation
    params = {**equation.params, "save": False}
    return equation.replace(outvars=equation.outvars[:outputs], params=params)


_forward = _Forward()
_tangent = _Tangent()
_backward = _Backward(_tangent)
register_dce_rule(_forward, _drop_unused_residuals)
