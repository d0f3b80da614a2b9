"""The rule for `jax.experimental.rnn.lstm`, which runs cuDNN. Keras' LSTM calls it on a GPU.

That function is a custom VJP around one `rnn_fwd`. A derivative that was taken before `accelerate`
leaves the bare `rnn_fwd`, whose fourth result is what cuDNN saves for `rnn_bwd`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, bind, from_jaxpr, number_in
from jaxops._src.core.notes import shapes_of
from jaxops._src.core.recurrent_params import Params, RNNWeights
from jaxops._src.core.sharding import share_of
from jaxops._src.ops.recurrent.stack import run_stack
from jaxops._src.primitives.recurrence import Cell, choice
from jaxops._src.primitives.recurrence.sweep import Size
from jaxops._src.programs.loops.sites import check_mesh
from jaxops._src.programs.rule import (
    Gain,
    LeftAloneError,
    Match,
    Rewrite,
    Settings,
    refuse_unknown_parameters,
)

_ARCHITECTURE = ("input_size", "hidden_size", "num_layers", "dropout", "bidirectional")
_FLOAT32 = np.dtype(np.float32)


class _Stack(NamedTuple):
    batch: int
    shard: int  # how many of the sequences one device has
    time: int
    features: int
    hidden: int
    layers: int
    directions: int
    precision: lax.Precision
    saved_shape: tuple[int, ...] | None  # of a bare `rnn_fwd`'s fourth result, which nothing reads

    def weight_shapes(self) -> list[tuple[int, ...]]:
        """In the order of the flat weights: all pairs (w_ih, w_hh), then all (b_ih, b_hh).

        The pairs go by layer and then by direction. A matrix has a row for each gate's unit.
        """
        rows = Cell.LSTM.gates * self.hidden
        matrices: list[tuple[int, ...]] = []
        for layer in range(self.layers):
            features = self.directions * self.hidden if layer else self.features
            matrices += [(rows, features), (rows, self.hidden)] * self.directions
        return [*matrices, *[(rows,)] * len(matrices)]


class _CudnnLSTMRule:
    sites = frozenset({"cudnn_lstm", "rnn_fwd"})

    def match(self, site: Equation, graph: Graph) -> Match[_Stack]:
        is_bare = site.name == "rnn_fwd"
        forward = site if is_bare else _forward_in(site)
        refuse_unknown_parameters(forward, {*_ARCHITECTURE, "cudnn_allow_tf32"})
        if forward.params["dropout"]:
            raise LeftAloneError("it has dropout, whose masks only cuDNN can draw")
        saved = forward.results[-1]
        if is_bare and (graph.users[saved] or saved in graph.results):
            raise LeftAloneError("cuDNN's backward pass reads it; put accelerate inside grad")
        stack = _read_stack(forward, saved.aval.shape if is_bare else None)
        if not is_bare and not _has_cudnns_gradient(site, forward):
            raise LeftAloneError("its custom VJP is not cuDNN's backward pass alone")
        *floats, lengths = site.operands
        # Keras gives every sequence all steps, and then nothing has to be masked.
        return Match(stack, floats if number_in(lengths) == stack.time else site.operands)

    def cost(self, plan: _Stack, settings: Settings) -> Gain:
        if settings.platform != "cuda":
            raise LeftAloneError("cuDNN's LSTM runs only on CUDA")
        size = Size(plan.time, plan.shard, plan.hidden, Cell.LSTM.gates, _FLOAT32, plan.directions)
        precision = (plan.precision, plan.precision)
        # A kernel that pays without a gradient also pays with one.
        reason = choice.why_no_kernel(size, precision)
        reason = reason or choice.why_slower(size, precision, trains=False)
        if reason:
            raise LeftAloneError(reason)
        return Gain(f"as lstm (layers: {plan.layers}, directions: {plan.directions})")

    def emit(
        self, plan: _Stack, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        x, h, c, weights, *lengths = operands
        y, state = run_stack(
            x,
            _unpacked(weights, plan),
            (h, c),
            lengths[0] if lengths else None,
            None,  # resets
            None,  # the key of dropout
            caller=settings.caller("lstm"),
            cell=Cell.LSTM,
            time_major=False,
            reverse=False,
            clip=None,
            dropout=0.0,
            precision=plan.precision,
        )
        if plan.saved_shape is None:
            return [y, *state]
        return [y, *state, jnp.zeros(plan.saved_shape, _FLOAT32)]


RULE = _CudnnLSTMRule()


def _forward_in(call: Equation) -> Equation:
    body = from_jaxpr(jaxprs.body_of(call.traced))
    (forward,) = body.equations
    if forward.operands != body.arguments or forward.results[:-1] != body.results:
        raise LeftAloneError("its operands and results are not those of cuDNN's LSTM")
    return forward


def _read_stack(forward: Equation, saved_shape: tuple[int, ...] | None) -> _Stack:
    """JAX checks no operand's type. cuDNN would read the bytes of any as if they were right."""
    avals = [operand.aval for operand in forward.operands]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise LeftAloneError("its sizes are symbolic")
    check_mesh(avals)
    params = forward.params
    batch, time, _ = forward.results[0].aval.shape
    stack = _Stack(
        batch=batch,
        shard=share_of(batch, avals),
        time=time,
        features=params["input_size"],
        hidden=params["hidden_size"],
        layers=params["num_layers"],
        directions=2 if params["bidirectional"] else 1,
        precision=lax.Precision.DEFAULT if params["cudnn_allow_tf32"] else lax.Precision.HIGHEST,
        saved_shape=saved_shape,
    )
    state = ((stack.layers * stack.directions, batch, stack.hidden), _FLOAT32)
    weights = ((sum(map(math.prod, stack.weight_shapes())),), _FLOAT32)
    x = ((batch, time, stack.features), _FLOAT32)
    expected = [x, state, state, weights, ((batch,), np.int32)]
    is_empty = any(aval.size == 0 for aval in avals)
    if is_empty or [(aval.shape, aval.dtype) for aval in avals] != expected:
        raise LeftAloneError(f"cuDNN's LSTM of these sizes does not take {shapes_of(avals)}")
    return stack


def _has_cudnns_gradient(call: Equation, forward: Equation) -> bool:
    """A user can give JAX's own function another rule, which only its trace shows."""

    def both_passes(operands: list[Array], cotangents: list[Array]) -> list[Array]:
        *floats, lengths = operands
        results, pull_back = jax.vjp(lambda *moving: bind(call, [*moving, lengths]), *floats)
        return [*results, *pull_back(cotangents)]

    operand_types = [operand.aval for operand in call.operands]
    result_types = [result.aval for result in call.results]
    # JAX's rules read the default precision anew, and refuse some that the call may not have had.
    with jax.default_matmul_precision("high" if forward.params["cudnn_allow_tf32"] else "highest"):
        passes = from_jaxpr(jax.make_jaxpr(both_passes)(operand_types, result_types)).pruned()
    if [equation.name for equation in passes.equations] != ["rnn_fwd", "rnn_bwd"]:
        return False
    first, second = passes.equations
    x, h, c, weights, lengths, *cotangents = passes.arguments
    y, last_h, last_c, saved = first.results
    return (
        all(first.params[key] == second.params[key] == forward.params[key] for key in _ARCHITECTURE)
        and first.operands == [x, h, c, weights, lengths]
        and second.operands == [*cotangents, x, h, c, weights, y, saved, lengths]
        and passes.results == [y, last_h, last_c, *second.results]
    )


def _unpacked(weights: Array, stack: _Stack) -> Params:
    """cuDNN's gates are in our order: i, f, g, o."""
    shapes = stack.weight_shapes()
    pieces = lax.split(weights, [math.prod(shape) for shape in shapes])
    arrays = [piece.reshape(shape).T for piece, shape in zip(pieces, shapes, strict=True)]
    matrices = arrays[: len(arrays) // 2]
    biases = arrays[len(arrays) // 2 :]
    every = list(map(RNNWeights, matrices[::2], matrices[1::2], biases[::2], biases[1::2]))
    starts = range(0, len(every), stack.directions)
    return [every[start : start + stack.directions] for start in starts]
