"""A cell's `forward`, and its `tangent` and `backward` as in core/derivatives.py.

All three take `moving`, which fixes what the forward pass saves. It is None for a forward pass that
has not been differentiated.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import JaxprEqn

from jaxops._src.core.derivatives import (
    Backward,
    Cotangents,
    Linearized,
    Tangent,
    Transposed,
    only_wanted,
    pull_back_linear,
)
from jaxops._src.core.primitive import (
    Caller,
    Primitive,
    push_forward,
    register_dce_rule,
)
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.batching import join_axis, leading_shape, over_leading_axes, split_axis
from jaxops._src.primitives.cells import choice, derivative, native_form, sequence_axes, xla_form
from jaxops._src.primitives.cells.derivative import Live, Moving
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions, Results
from jaxops._src.primitives.recurrence import choice as speed
from jaxops._src.primitives.recurrence.padding import aligned
from jaxops._src.primitives.recurrence.sweep import Bounds


def run_cell(operands: CellOperands, options: CellOptions, caller: Caller) -> Results[Array]:
    results = _forward(operands, caller=caller, options=options, moving=None, save=False)
    return _as_results(results, options)


class _Residuals(NamedTuple):
    operands: CellOperands
    saved: Results[Array]  # of the streams only the messages, and no state


_TangentOperands = Linearized[_Residuals, CellOperands]
_BackwardOperands = Linearized[_Residuals, Cotangents]  # those of the streams, then of the states
_Operands = CellOperands | _TangentOperands | _BackwardOperands


def _primals(operands: _Operands) -> CellOperands:
    return operands if isinstance(operands, CellOperands) else operands.residuals.operands


def _as_results(arrays: Sequence[Array], options: CellOptions) -> Results[Array]:
    count = len(options.cell.streams_out)
    return Results(tuple(arrays[:count]), tuple(arrays[count:]))


def _for_each_example(function: Callable[[Any], list[Array]], operands: _Operands) -> list[Array]:
    return over_leading_axes(function, operands, _primals(operands).levels)


def _forward_program(options: CellOptions, moving: Moving | None, save: bool) -> derivative.Forward:
    program = derivative.forward(options.cell, moving)
    return program if save else program._replace(slopes=(), links=())


def _result_shapes(
    operands: _Operands, options: CellOptions, moving: Moving | None = None, save: bool = False
) -> Results[ShapeDtypeStruct]:
    cell = options.cell
    primals = _primals(operands)
    hidden = primals.hidden
    leading = leading_shape(operands, primals.levels)
    rows = (*leading, *primals.steps_shape)
    streams = [
        ShapeDtypeStruct((*rows, len(stream.pieces) * hidden), stream.dtype)
        for stream in cell.streams_out
    ]
    state = [
        ShapeDtypeStruct((*leading, *array.shape[-2:]), array.dtype) for array in primals.state
    ]
    program = _forward_program(options, moving, save)
    slopes, links = (
        ShapeDtypeStruct((*rows, 1, aligned(hidden), len(group)), cell.real) if group else None
        for group in (program.slopes, program.links)
    )
    return Results(tuple(streams), tuple(state), slopes, links)


def _plain_vjp(
    operands: CellOperands,
    options: CellOptions,
    moving: Moving,
    is_live: Sequence[bool] | None = None,
) -> tuple[list[Array], Callable[[list[Array]], tuple[CellOperands]]]:
    """`jax.vjp` of the plain form's live results, in those arguments that move."""

    def chosen(
        flags: Sequence[bool], new: Sequence[Array], old: Sequence[Array]
    ) -> tuple[Array, ...]:
        return tuple(a if flag else b for flag, a, b in zip(flags, new, old, strict=True))

    def plain(floats: CellOperands) -> list[Array]:
        moved = floats._replace(
            inputs=chosen(moving.inputs, floats.inputs, operands.inputs),
            parameters=chosen(moving.parameters, floats.parameters, operands.parameters),
            bounds=operands.bounds,
        )
        results = xla_form.differentiable(moved, options)
        return results if is_live is None else list(itertools.compress(results, is_live))

    return jax.vjp(plain, operands._replace(bounds=Bounds()))


def _as_linearized(operands: CellOperands, options: CellOptions, moving: Moving) -> list[Array]:
    """The results after a first derivative, which replaces each custom function by its rule."""
    return _for_each_example(lambda example: _plain_vjp(example, options, moving)[0], operands)


class _CellPrimitive(Primitive):
    """The choice between the kernels and the XLA form."""

    def dtype(self, operands: _Operands) -> np.dtype:
        return _primals(operands).weights.dtype

    def why_no_kernel(self, operands: _Operands, **params: Any) -> str | None:
        options = params["options"]
        return speed.why_no_kernel(_primals(operands).size(options), options.precision)

    def why_none_on(self, platform: str, operands: _Operands, **params: Any) -> str | None:
        return choice.why_none_on(platform, params["options"].cell, _primals(operands).hidden)

    def needs_compiler(self, **params: Any) -> bool:
        return True

    def needs_clusters(self, **params: Any) -> bool:
        return derivative.has_sums(params["options"].cell)

    def why_slower(self, operands: _Operands, platform: str, **params: Any) -> str | None:
        options = params["options"]
        size = _primals(operands).size(options)
        return speed.why_slower(size, options.precision, trains=params["moving"] is not None)


class _Forward(_CellPrimitive):
    """Gives `Results`, with the residuals if `save` is set."""

    name = "jaxops_cell_forward"
    takes_symbolic_zeros = True

    def results(self, operands: CellOperands, **params: Any) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(_result_shapes(operands, **params))

    def compute(self, operands: CellOperands, *, native: bool, **params: Any) -> list[Array]:
        form = native_form.forward if native else xla_form.forward
        program = _forward_program(**params)
        return _for_each_example(
            lambda example: jax.tree.leaves(form(example, params["options"], program)), operands
        )

    def on_shards(
        self, operands: CellOperands, split: Split, *, caller: Caller, **params: Any
    ) -> OnShards:
        specs = sequence_axes.Specs(split, operands, params["options"])
        result_specs = jax.tree.leaves(specs.of(_result_shapes(operands, **params)))
        bind = functools.partial(self, caller=caller, **params)
        return OnShards(bind, specs.of(operands), result_specs)

    def batch(
        self, operands: CellOperands, /, size: int, *, caller: Caller, **params: Any
    ) -> list[Array]:
        """Examples that share the weights become one batch, so their gradients are never apart."""
        if operands.weights.shape[0] != 1:
            return self(operands, caller=caller, **params)
        options = params["options"]
        levels = operands.levels - 1

        def joined(array: Array, axis: int | None) -> Array:
            if axis is None:
                return array[0]
            return join_axis(jnp.broadcast_to(array, (size, *array.shape[1:])), levels + axis)

        def apart(array: Array, axis: int | None) -> Array:
            assert axis is not None
            return split_axis(array, levels + axis, size, operands.state[0].shape[-2])

        if split := caller.split:
            caller = caller.resplit(batch=split.batch[1:], entries=split.batch[0] + split.entries)
        whole = sequence_axes.map_arrays(joined, operands, options)
        structure = jax.tree.structure(_result_shapes(whole, **params))
        results = jax.tree.unflatten(structure, self(whole, caller=caller, **params))
        return jax.tree.leaves(sequence_axes.map_arrays(apart, results, options))

    def jvp(
        self,
        operands: CellOperands,
        tangents: CellOperands,
        *,
        caller: Caller,
        options: CellOptions,
        moving: Moving | None,
        save: bool,
    ) -> tuple[list[Array], list[Array]]:
        if moving is not None:
            results = self(operands, caller=caller, options=options, moving=moving, save=save)
            as_linearized = functools.partial(_as_linearized, options=options, moving=moving)
            return results, push_forward(as_linearized, operands, tangents)

        moving = Moving(
            tuple(tangent is not None for tangent in tangents.inputs),
            tuple(tangent is not None for tangent in tangents.parameters),
        )
        arrays = self(operands, caller=caller, options=options, moving=moving, save=True)
        structure = jax.tree.structure(_result_shapes(operands, options, moving, save=True))
        forward = jax.tree.unflatten(structure, arrays)
        saved = forward._replace(streams=forward.streams[:1], state=())
        linearized_operands = Linearized(_Residuals(operands, saved), tangents)
        derivatives = _tangent(linearized_operands, caller=caller, options=options, moving=moving)
        return [*forward.streams, *forward.state], derivatives

    def transpose(
        self, operands: CellOperands, *cotangents: Array | None, options: CellOptions, **_: Any
    ) -> Transposed:
        """For a cell that is linear itself."""

        def plain(operands: CellOperands) -> list[Array]:
            return _for_each_example(
                lambda example: xla_form.differentiable(example, options), operands
            )

        return pull_back_linear(plain, operands, cotangents)


class _Tangent(_CellPrimitive, Tangent[_Residuals, CellOperands]):
    """Gives the tangents of the streams and the final state."""

    name = "jaxops_cell_tangent"
    why_plain = "forward mode differentiates a scan"
    takes_symbolic_zeros = True

    def results(
        self, operands: _TangentOperands, *, options: CellOptions, moving: Moving
    ) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(_result_shapes(operands, options))

    def leading_shape(self, operands: _TangentOperands) -> tuple[int, ...]:
        return leading_shape(operands, _primals(operands).levels)

    def plain(
        self, operands: _TangentOperands, *, options: CellOptions, moving: Moving
    ) -> list[Array]:
        function = functools.partial(xla_form.differentiable, options=options)
        return _for_each_example(
            lambda example: push_forward(function, _primals(example), example.linear), operands
        )


class _Backward(_CellPrimitive, Backward[_Residuals, CellOperands]):
    name = "jaxops_cell_backward"

    def plain(
        self,
        operands: _BackwardOperands,
        *,
        options: CellOptions,
        moving: Moving,
        wanted: CellOperands,
    ) -> list[Array]:
        is_live = [cotangent is not None for cotangent in operands.linear]

        def gradients(example: _BackwardOperands) -> list[Array]:
            _, pull_back = _plain_vjp(_primals(example), options, moving, is_live)
            return only_wanted(pull_back(jax.tree.leaves(example.linear))[0], wanted)

        return _for_each_example(gradients, operands)

    def compute(self, operands: _BackwardOperands, *, native: bool, **params: Any) -> list[Array]:
        options, moving, wanted = params["options"], params["moving"], params["wanted"]
        cell = options.cell
        live = _live([cotangent is not None for cotangent in operands.linear], options)
        programs = derivative.forward(cell, moving), derivative.backward(cell, moving, live)
        dw_dtype = cell.dtype if wanted.weights is None else wanted.weights.dtype
        form = native_form.backward if native else xla_form.backward

        def gradients(example: _BackwardOperands) -> list[Array]:
            primals, saved = example.residuals
            streams, state = _as_results(example.linear, options)[:2]
            zeros = jnp.zeros_like(primals.state[0])
            cotangents = Results(
                tuple(jax.tree.leaves(streams)),
                tuple(zeros if cotangent is None else cotangent for cotangent in state),
            )
            found = form(primals, saved, cotangents, options, programs, dw_dtype)
            every = CellOperands(
                _spread(found.inputs, moving.inputs),
                found.weights,
                _spread(found.parameters, moving.parameters),
                tuple(found.state),
            )
            return only_wanted(every, wanted)

        return _for_each_example(gradients, operands)

    def compute_partitioned(
        self, operands: _BackwardOperands, *, options: CellOptions, **params: Any
    ) -> list[Array]:
        options = dataclasses.replace(options, is_partitioned=True)
        return self.compute(operands, native=False, options=options, **params)

    def specs(
        self, operands: _BackwardOperands, split: Split, *, wanted: CellOperands, **params: Any
    ) -> tuple[Linearized, CellOperands]:
        (primals, saved), cotangents = operands
        specs = sequence_axes.Specs(split, primals, params["options"])
        of_cotangents = specs.of(_as_results(cotangents, params["options"]))
        of_residuals = _Residuals(specs.of(primals), specs.of(saved))
        linear = (*of_cotangents.streams, *of_cotangents.state)
        return Linearized(of_residuals, linear), specs.of(wanted)


def _spread(arrays: Sequence[Array], flags: Sequence[bool]) -> tuple[Any, ...]:
    """With None wherever a flag is false."""
    rest = iter(arrays)
    return tuple(next(rest) if flag else None for flag in flags)


def _live(flags: Sequence[bool], options: CellOptions) -> Live:
    count = len(options.cell.streams_out)
    return Live(tuple(flags[:count]), tuple(flags[count:]))


def _drop_unused_residuals(equation: JaxprEqn, used: list[bool]) -> JaxprEqn:
    """As in the first pass of `jax.checkpoint`."""
    cell = equation.params["options"].cell
    count = len(cell.streams_out) + len(cell.states)
    if any(used[count:]):
        return equation
    return equation.replace(
        outvars=equation.outvars[:count], params={**equation.params, "save": False}
    )


def _drop_unused_states(equation: JaxprEqn, used: list[bool]) -> JaxprEqn:
    """So that a `scan` around it carries no zero cotangent for a state that nothing needs."""
    params = equation.params
    options = params["options"]
    live = derivative.with_live_states(options.cell, params["moving"], _live(used, options))
    residuals, tangents = params["tree"].unflatten(equation.invars)
    state = _spread(list(itertools.compress(tangents.state, live.states)), live.states)
    kept, tree = jax.tree.flatten(Linearized(residuals, tangents._replace(state=state)))
    return equation.replace(invars=kept, params={**params, "tree": tree})


_forward = _Forward()
_tangent = _Tangent()
_backward = _Backward(_tangent)
register_dce_rule(_forward, _drop_unused_residuals)
register_dce_rule(_tangent, _drop_unused_states)
