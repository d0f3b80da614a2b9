"""Which parts a loop is split into, and what each of them runs on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cases import normal
from tests.programs import loop_checks
from tests.programs.generated_chains import Chain, build, draw_arguments
from tests.programs.helpers import sites
from tests.programs.loop_checks import STEPS, assert_same_function, for_cuda, lowered
from tests.programs.small_loops import BATCH, HIDDEN, draw, loop_of, recurrence_of
from tests.tolerance import assert_equal

RNN = "scan_cell (gates: 1, states: 1)"
LSTM = "scan_cell (gates: 4, states: 2)"
SPLITS = {
    Chain(("lstm", "rnn")): f"split into {LSTM} and {RNN}",
    Chain(("lstm", "rnn"), mapped="weights"): f"split into {LSTM} and {RNN}",
    Chain(("counter", "rnn", "running_loss")): f"split into a sum, {RNN} and a sum",
    Chain(("rnn",), loop="fori_loop"): f"split into a sum, {RNN} and one write of all rows",
    Chain(("rnn",), loop="fori_loop", mapped="inputs"): (
        f"split into a sum, {RNN} and one write of all rows"
    ),
    Chain(("noise_from_the_inputs", "rnn")): f"as {RNN}",
    Chain(("delay", "average", "rnn")): f"split into a shift, linear_scan and {RNN}",
    Chain(("rnn", "running_maximum")): "as scan_cell (gates: 1, states: 2)",
    Chain(("reset_first_gru",)): "as scan_cell (gates: 3, states: 1, stages: 2)",
    Chain(("rnn", "rnn"), has_feedback=True): "as scan_cell (gates: 4, states: 3, stages: 4)",
}


def verdicts(chain, rng):
    return sites(for_cuda(build(chain)), *draw_arguments(chain, rng, STEPS), op="scan")


@pytest.mark.every_jax
@pytest.mark.parametrize("chain", SPLITS, ids=lambda chain: " ".join(chain.parts))
def test_no_loop_remains(chain, rng):
    assert verdicts(chain, rng) == [f"taken: {SPLITS[chain]}"]
    text = lowered(for_cuda(build(chain)), *draw_arguments(chain, rng, STEPS))
    assert loop_checks.FORWARD_KERNEL in text and "stablehlo.while" not in text


@pytest.mark.usefixtures("without_loop_kernels")
def test_a_part_that_stays_a_loop_has_a_row_of_its_own(rng):
    left, taken = sorted(verdicts(Chain(("rnn", "elements_move")), rng))
    assert taken == f"taken: split into {RNN} and a loop of its own"
    assert left.startswith("left: its step mixes the elements of its carry")


@pytest.mark.parametrize(
    "parts",
    [("running_loss", "counter"), ("delay",), ("average", "spiking"), ("branch", "average")],
    ids=" ".join,
)
@pytest.mark.usefixtures("without_loop_kernels")
def test_a_split_that_would_not_gain_is_not_made(parts, rng):
    chain = Chain(parts)
    arguments = draw_arguments(chain, rng, STEPS)
    (verdict,) = verdicts(chain, rng)
    assert verdict.startswith("left")
    assert lowered(for_cuda(build(chain)), *arguments).count("stablehlo.while") == (
        lowered(build(chain), *arguments).count("stablehlo.while")
    )


@pytest.mark.every_jax
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_noise_keeps_its_bits(generator, rng):
    def step(w, carry, x):
        h, key = carry
        key, fresh = jax.random.split(key)
        noise = jax.random.uniform(fresh, h.shape)
        return (jnp.tanh(h @ w + x + noise), key), noise

    def function(w, h, x):
        (h, key), noise = loop_of(step)(w, (h, jax.random.key(3, impl=generator)), x)
        return h, jax.random.key_data(key), noise

    arguments = draw(rng)
    _, key, noise = jax.jit(for_cuda(function))(*arguments)
    _, expected_key, expected_noise = jax.jit(function)(*arguments)
    assert_equal(key, expected_key)
    assert_equal(noise, expected_noise)
    assert loop_checks.FORWARD_KERNEL in lowered(for_cuda(function), *arguments)


WRITES = {
    "set": lambda rows, i, h: rows.at[i].set(h),
    "set, clipped": lambda rows, i, h: rows.at[i].set(h, mode="clip"),
    "update slice": lambda rows, i, h: lax.dynamic_update_index_in_dim(rows, h, i, 0),
    "another axis": lambda rows, i, h: rows.at[:, i].set(h.sum(0)),
    "part of a row": lambda rows, i, h: rows.at[i, 1:].set(h[1:]),
    "two rows": lambda rows, i, h: lax.dynamic_update_slice_in_dim(rows, jnp.stack([h, -h]), i, 0),
    "add": lambda rows, i, h: rows.at[i].add(h),
    "read too": lambda rows, i, h: rows.at[i].set(h + rows[0]),
}


@pytest.mark.every_jax
@pytest.mark.parametrize(("reverse", "is_mapped"), [(False, True), (True, False)])
@pytest.mark.parametrize("name", WRITES)
def test_rows_that_repeat_or_are_out_of_range(name, reverse, is_mapped, rng):
    ids = np.array([1, -9, 0, 1, 7, -1, 2, 1, 5], np.int32)

    def function(w, h, x, rows):
        def step(carry, now):
            h = jnp.tanh(carry[0] @ w + now[0])
            return (h, WRITES[name](carry[1], now[1], h)), None

        return lax.scan(step, (h, rows), (x, ids), reverse=reverse)[0]

    w, *others = *draw(rng), normal(rng, (5, BATCH, HIDDEN))
    if is_mapped:
        function = jax.vmap(function, (None, 0, 0, 0))
        others = [np.stack([array, -array]) for array in others]
    assert_same_function(function, w, *others)
    assert loop_checks.FORWARD_KERNEL in lowered(for_cuda(function), w, *others)


@pytest.mark.every_jax
def test_a_read_past_the_end_has_the_last_rows_gradient(rng):
    def function(w, h, x):
        return lax.fori_loop(0, STEPS, lambda i, h: jnp.tanh(h @ w + x[i + 2]), h)

    arguments = draw(rng)
    assert_same_function(function, *arguments)
    loop_checks.assert_taken(for_cuda(function), *arguments)


@pytest.mark.usefixtures("without_loop_kernels")
def test_a_cell_reads_what_lies_between_two_parts_that_stay_one_loop(rng):
    def step(w, carry, x):
        low, high, h = carry
        low = jnp.sin(low[::-1] + x[:, 0])
        between = jnp.broadcast_to(jnp.cos(low)[:, None], x.shape)
        high = jnp.sin(high[::-1] + between)
        h = jnp.tanh(h @ w + between) * high
        return (low, high, h), h

    def function(w, h, x):
        return loop_of(step)(w, (h[:, 0], h, h), x)

    arguments = draw(rng)
    assert_same_function(function, *arguments)
    assert sorted(loop_checks.loop_forms(for_cuda(function), *arguments)) == ["left", "taken"]


def gated_rnn(w, h, x):
    return jnp.tanh(h @ w + x) * jax.nn.sigmoid(h @ w.T + w[0])


MAPPED_WEIGHTS = {
    "ensemble": lambda loop: jax.vmap(loop, (0, None, None)),
    "inside the batch": lambda loop: jax.vmap(jax.vmap(loop, (0, None, None)), (None, 0, 1)),
    "last axis": lambda loop: lambda w, h, x: jax.vmap(loop, (2, None, None))(w.T, h, x),
    "one for each sequence": lambda loop: jax.vmap(loop, (0, 0, 1)),
    "two axes": lambda loop: (
        lambda w, h, x: jax.vmap(jax.vmap(loop, (0, None, None)), (1, None, None))(
            jnp.stack([w, -w.mT]), h, x
        )
    ),
    "one model": lambda loop: lambda w, h, x: jax.vmap(loop, (0, None, None))(w[:1], h, x),
}


@pytest.mark.parametrize("name", MAPPED_WEIGHTS)
def test_weights_under_vmap(name, rng):
    _, h, x = draw(rng)
    arguments = normal(rng, (BATCH, HIDDEN, HIDDEN)) / 2, h, x
    function = MAPPED_WEIGHTS[name](recurrence_of(gated_rnn))
    assert_same_function(function, *arguments)
    loop_checks.assert_taken(for_cuda(function), *arguments)


def test_heads_with_weights_of_their_own_and_shared_ones(rng):
    def update(weights, h, x):
        return jnp.tanh(jnp.einsum("bgi,goi->bgo", h, weights[0]) + h @ weights[1] + x)

    weights = normal(rng, (2, HIDDEN, HIDDEN)) / 3, normal(rng, (HIDDEN, HIDDEN)) / 3
    x = normal(rng, (STEPS, BATCH, 2, HIDDEN))
    assert_same_function(recurrence_of(update), weights, x[0], x)
    loop_checks.assert_taken(for_cuda(recurrence_of(update)), weights, x[0], x)


def test_a_stage_out_of_turn_gives_no_nan(rng):
    """Out of turn its arguments are zeros, where the slopes of these roots are infinite."""

    def update(w, h, x):
        inner = jnp.sqrt(jnp.abs(h @ w + x)) / jnp.abs(x)
        return jnp.tanh(jnp.sqrt(jnp.abs(jnp.tanh(inner) @ w.T * h)))

    w, h, x = draw(rng)
    # Dividing by a small x would magnify the rounding of a saturated tanh.
    arguments = w, h, x + np.sign(x)
    loop_checks.assert_finite(assert_same_function(recurrence_of(update), *arguments))
    loop_checks.assert_taken(for_cuda(recurrence_of(update)), *arguments)


@pytest.mark.parametrize("passes", [lambda loss: loss, jax.grad], ids=["loss", "gradient"])
@pytest.mark.parametrize(
    "parts",
    [("lstm", "rnn", "running_loss"), ("reset_first_gru", "average"), ("rnn", "elements_move")],
    ids=" ".join,
)
def test_memory(parts, passes):
    """One array over all steps is twice the 256 MB that any program may add."""
    function = build(Chain(parts))

    def loss(floats, flags):
        return sum(array.sum() for array in function(floats, flags)[1:])

    sizes = (len(parts), 256, 1024), (len(parts), 64, 256), (8000, 64, 256)
    floats = [jax.ShapeDtypeStruct(size, np.float32) for size in sizes]
    shapes = floats, jax.ShapeDtypeStruct((8000, 64, 1), bool)
    loop_checks.assert_no_more_memory(passes(for_cuda(loss)), passes(loss), shapes)
    assert loop_checks.FORWARD_KERNEL in lowered(passes(for_cuda(loss)), *shapes)
