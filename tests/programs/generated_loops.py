"""Builds the recurrent program of a `Recipe`, and its arguments."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from tests.programs.custom_rules import tanh_with_clipped_vjp
from tests.programs.derivatives import along_direction, forward_mode, reverse_mode
from tests.programs.loop_recipes import ACTIVATIONS, CELLS, DTYPES, MESSAGES

_LARGE_INPUTS = 2.0**15  # Inputs are within 1.9, so these come near float16's 65,504.


class Floats(NamedTuple):
    """The arguments that have derivatives. Sequences are time-major."""

    w_ih: Array
    w_hh: Array
    bias: Array
    learned_state: Array
    dropout: Array
    states: tuple[Array, ...]
    x: Array


class Flags(NamedTuple):
    is_reset: Array
    is_valid: Array


_BATCH_AXES = (Floats(None, None, None, None, dropout=0, states=0, x=1), Flags(1, 1))


def argument_shapes(recipe, steps, batch, hidden):
    cell = CELLS[recipe.cell]
    dtypes = DTYPES[recipe.dtypes]
    width = cell.gates * hidden
    state = jax.ShapeDtypeStruct((batch, hidden), dtypes.state)
    weights = jax.ShapeDtypeStruct((hidden, width), dtypes.weights)
    flags = jax.ShapeDtypeStruct((steps, batch, 1), bool)
    floats = Floats(
        w_ih=weights,
        w_hh=weights,
        bias=jax.ShapeDtypeStruct((width,), dtypes.weights),
        learned_state=jax.ShapeDtypeStruct((hidden,), dtypes.state),
        dropout=state,
        states=(state,) * cell.states,
        x=jax.ShapeDtypeStruct((steps, batch, hidden), dtypes.inputs),
    )
    return floats, Flags(flags, flags)


def draw_arguments(recipe, rng, steps, batch=4, hidden=8):
    shapes, flag_shapes = argument_shapes(recipe, steps, batch, hidden)
    magnitude = CELLS[recipe.cell].magnitude

    def uniform(like, limit):
        return rng.uniform(-limit, limit, like.shape).astype(like.dtype)

    floats = Floats(
        w_ih=uniform(shapes.w_ih, hidden**-0.5),
        w_hh=uniform(shapes.w_hh, hidden**-0.5),
        bias=uniform(shapes.bias, 0.5),
        learned_state=uniform(shapes.learned_state, magnitude),
        dropout=rng.choice([0, 1.25, 1.25], shapes.dropout.shape).astype(shapes.dropout.dtype),
        states=tuple(uniform(state, magnitude) for state in shapes.states),
        x=uniform(shapes.x, 1.9 * (_LARGE_INPUTS if recipe.has_large_inputs else 1)),
    )
    flags = Flags(
        is_reset=rng.random(flag_shapes.is_reset.shape) < 0.2,
        is_valid=rng.random(flag_shapes.is_valid.shape) < 0.75,
    )
    _hide_nan(recipe, floats, flags)
    return floats, flags


def _hide_nan(recipe, floats, flags):
    """In the first sequence alone, so that the others' gradients stay finite in any case."""
    if recipe.nan_in == "first states":
        flags.is_reset[-1 if recipe.is_reversed else 0, 0] = True
        for state in floats.states:
            state[0] = np.nan
    elif recipe.nan_in:
        middle = len(floats.x) // 2
        flags.is_valid[middle, 0] = False
        floats.x[middle, 0] = np.nan


def _input(recipe, x, is_valid):
    if recipe.nan_in == "zeroed inputs":
        x = jnp.where(is_valid, x, 0)
    if recipe.has_large_inputs:
        x = x / _LARGE_INPUTS
    return ACTIVATIONS[recipe.of_input](x) if recipe.of_input else x


def _reset(recipe, floats, state, is_reset):
    match recipe.reset:
        case "selected":
            return jnp.where(is_reset, 0, state)
        case "multiplied":
            return state * (1 - is_reset.astype(state.dtype))
        case "learned":
            return jnp.where(is_reset, floats.learned_state, state)
    return state


def _products(recipe, floats, x, message):
    dtype = message.dtype
    x = x.astype(dtype)
    w_ih = floats.w_ih.astype(dtype)
    w_hh = floats.w_hh.astype(dtype)
    if recipe.obstacle == "custom_vjp on a weight":
        w_hh = tanh_with_clipped_vjp(w_hh)
    if recipe.has_second_product:
        message = jnp.tanh(message @ w_ih[:, : len(w_ih)])
    match recipe.product:
        case "joined with the input":
            return jnp.concatenate([x, message], -1) @ jnp.concatenate([w_ih, w_hh])
        case "a dot for each gate":
            blocks = jnp.split(w_hh, CELLS[recipe.cell].gates, -1)
            return x @ w_ih + jnp.concatenate([message @ block for block in blocks], -1)
    return x @ w_ih + message @ w_hh


def _normed(recipe, gates):
    if recipe.norm == "layer":
        gates = gates - gates.mean(-1, keepdims=True)
    if recipe.norm:
        gates = gates * lax.rsqrt(jnp.mean(gates**2, -1, keepdims=True) + 0.01)
    return gates


def _step(recipe, floats, carry, now):
    cell = CELLS[recipe.cell]
    dtypes = DTYPES[recipe.dtypes]
    states, path = carry
    x, flags = now

    x = _input(recipe, x, flags.is_valid)
    old = tuple(_reset(recipe, floats, state, flags.is_reset) for state in states)
    scaled = old if cell.magnitude == 1 else [state * (1 / cell.magnitude) for state in old]
    message = MESSAGES[recipe.message](scaled, x.astype(dtypes.state), floats.dropout)
    message = message.astype(dtypes.product)
    gates = _products(recipe, floats, x, message).astype(dtypes.state)
    gates = jnp.split(_normed(recipe, gates + floats.bias.astype(dtypes.state)), cell.gates, -1)
    if recipe.obstacle == "softmax":
        gates[0] = nn.softmax(gates[0])
    new = cell.update(old, gates, ACTIVATIONS[recipe.activation])
    if recipe.is_masked:
        new = jax.tree.map(partial(jnp.where, flags.is_valid), new, old)

    outputs = {
        None: (),
        "first state": new[:1],
        "all states": new,
        "intermediates": (message, gates[0]),
    }
    distance = jnp.sqrt((new[0] - old[0]) ** 2) if recipe.unused else None
    if recipe.unused == "carry":
        path = path + distance
    unused_output = distance if recipe.unused == "output" else None
    return (new, path), (outputs[recipe.output], unused_output)


def _loop(recipe, floats, flags):
    """Returns what the loss uses, and what it does not."""
    step = partial(_step, recipe, floats)
    if recipe.has_checkpoint:
        step = jax.checkpoint(step)
    path = jnp.zeros_like(floats.states[0]) if recipe.unused == "carry" else None
    (states, path), (outputs, unused_output) = lax.scan(
        step, (floats.states, path), (floats.x, flags), reverse=recipe.is_reversed
    )
    return (states, outputs), (path, unused_output)


def _loss(recipe, used):
    """The squares make the cotangents depend on the arguments."""
    magnitude = CELLS[recipe.cell].magnitude
    widened = [y.astype(jnp.promote_types(y.dtype, jnp.float32)) for y in jax.tree.leaves(used)]
    return along_direction([y + (y / magnitude) ** 2 / 4 for y in widened])


def build_loss(recipe, wrap):
    """Gives the loss and the loop's results, with `wrap` in the place of `accelerate`."""
    loop = partial(_loop, recipe)
    if recipe.vmap == "inside":
        loop = jax.vmap(loop, _BATCH_AXES)

    def with_loss(floats, flags):
        used, _ = loop(floats, flags)
        return _loss(recipe, used), used

    wrapped = wrap(with_loss if recipe.loss == "inside" else loop)
    if recipe.vmap == "outside":
        wrapped = jax.vmap(wrapped, _BATCH_AXES)

    def loss_and_results(floats, flags):
        if recipe.loss == "inside":
            losses, used = wrapped(floats, flags)
            return losses.sum(), used
        used, unused = wrapped(floats, flags)
        return _loss(recipe, used), (used, unused)

    return loss_and_results


def build_derivative(recipe, wrap):
    """Gives the loop's results and the recipe's derivative.

    The loss is left out: one number's error says too little of how large an error may be.
    """
    loss_and_results = build_loss(recipe, wrap)

    def results(floats, flags):
        return loss_and_results(floats, flags)[1]

    def gradient(floats, flags):
        return jax.grad(lambda floats: loss_and_results(floats, flags)[0])(floats)

    return {
        "forward": forward_mode(results),
        "reverse": jax.grad(loss_and_results, has_aux=True),
        "forward over reverse": forward_mode(gradient),
        "reverse over reverse": reverse_mode(gradient),
    }[recipe.derivative]


def unwrapped(function):
    return function


def build_oracle(recipe):
    """The derivative for float64 arguments, in which no cast rounds."""
    return build_derivative(dataclasses.replace(recipe, dtypes="f64"), unwrapped)
