"""`jax.experimental.rnn.lstm` under `accelerate`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import rnn

import jaxops
from tests.programs.loop_checks import for_cuda, lowered
from tests.recurrent import oracle
from tests.tolerance import assert_close_after_steps, assert_equal

FORWARD_KERNEL = "@jaxops_recurrence_forward"
BACKWARD_KERNEL = "@jaxops_recurrence_backward"
STATIC = (5, 6, 7, 8, 9, 10)  # of `rnn.lstm`'s arguments


@pytest.fixture(autouse=True)
def workspace_sizes(monkeypatch):
    """Tracing asks cuDNN for them."""
    if jax.default_backend() != "gpu":
        query = "compute_rnn_workspace_reserve_space_sizes"
        monkeypatch.setattr(rnn.gpu_rnn, query, lambda *_: (8, 8), raising=False)


@dataclasses.dataclass(frozen=True)
class Stack:
    layers: int = 1
    directions: int = 1
    lengths: tuple[int, ...] | None = None  # or else all steps, written as Keras writes it
    time: int = 12
    batch: int = 3
    features: int = 5
    hidden: int = 6
    dropout: float = 0.0
    precision: str | None = "highest"

    @property
    def sizes(self):
        return self.features, self.hidden, self.layers, self.directions == 2

    @property
    def static(self):
        return *self.sizes[:3], self.dropout, self.directions == 2, self.precision

    def seq_lengths(self):
        if self.lengths is None:
            return jnp.full(self.batch, self.time, jnp.int32)
        return jnp.array(self.lengths, jnp.int32)

    def __call__(self, x, h, c, weights, lstm=rnn.lstm):
        return lstm(x, h, c, weights, self.seq_lengths(), *self.static)

    def shapes(self):
        """Of the operands, and of the results."""
        steps = (self.batch, self.time)
        state = (self.layers * self.directions, self.batch, self.hidden)
        weights = (rnn.get_num_params_in_lstm(*self.sizes),)
        y = (*steps, self.directions * self.hidden)
        return [(*steps, self.features), state, state, weights], [y, state, state]

    def types(self):
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes()[0]]

    def draw(self, rng):
        """The operands, and the results' cotangents."""
        return [
            tuple((rng.standard_normal(shape) * 0.4).astype(np.float32) for shape in shapes)
            for shapes in self.shapes()
        ]

    def params(self, weights):
        """As JAX itself unpacks them."""
        arrays = rnn.unpack_lstm_weights(weights, *self.sizes)
        every = [jaxops.RNNWeights(*(kind[i].T for kind in arrays)) for i in arrays[0]]
        return [every[i : i + self.directions] for i in range(0, len(every), self.directions)]

    def expected(self, operands, cotangents):
        x, h, c, weights = operands
        dy, *d_state = cotangents
        (y, state), pull_back = oracle.layers(
            "lstm", x.swapaxes(0, 1), self.params(weights), (h, c), self.lengths
        )
        dx, d_params, d_state = pull_back((dy.swapaxes(0, 1), tuple(d_state)))
        d_weights = np.full(weights.shape, np.nan)
        places = jax.tree.leaves(self.params(np.arange(weights.size)))
        for place, gradient in zip(places, jax.tree.leaves(d_params), strict=True):
            d_weights[place] = gradient
        return (y.swapaxes(0, 1), *state), (dx.swapaxes(0, 1), *d_state, d_weights)


def both_passes(function):
    def both(operands, cotangents):
        results, pull_back = jax.vjp(function, *operands)
        return results, pull_back(cotangents)

    return both


def assert_all_close(actual, expected, dtype=np.float32):
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, one), other in pairs:
        assert_close_after_steps(one, other, dtype, 12 * 64, jax.tree_util.keystr(path))


def sites(function, *arguments):
    rows = jaxops.explain(function, *arguments).rows
    return [f"{row.form}: {row.reason}" for row in rows if row.op in ("cudnn_lstm", "rnn_fwd")]


def gradient_of(function):
    return jax.grad(lambda *operands: function(*operands)[0].sum(), (0, 3))


DEEP = Stack(layers=2, directions=2, lengths=(12, 1, 7))
STACKS = [Stack(), Stack(directions=2), Stack(layers=3, lengths=(5, 12, 9)), DEEP]


@pytest.mark.parametrize("stack", [*STACKS, Stack(lengths=(0, 12, 3))], ids=repr)
def test_values_and_gradients(stack, rng):
    arguments = stack.draw(rng)
    actual = jax.jit(both_passes(for_cuda(stack)))(*arguments)
    assert_all_close(actual, stack.expected(*arguments))


def test_the_oracle_reads_the_weights_as_jaxs_reference_does(rng):
    (x, h, c, weights), cotangents = DEEP.draw(rng)
    arrays = rnn.unpack_lstm_weights(weights, *DEEP.sizes)
    reference = rnn.lstm_ref(x, h, c, *arrays, DEEP.seq_lengths(), *DEEP.static[:-1])
    assert_all_close(reference, DEEP.expected((x, h, c, weights), cotangents)[0])


@pytest.mark.every_jax
@pytest.mark.parametrize("stack", STACKS, ids=repr)
def test_it_agrees_with_cudnn(stack, gpu, rng):
    """No length is 0, for which cuDNN's backward pass is reported to fail."""
    arguments = stack.draw(rng)
    assert sites(for_cuda(stack), *stack.types())[0].startswith("taken")
    actual = jax.jit(both_passes(for_cuda(stack)))(*arguments)
    assert_all_close(actual, jax.jit(both_passes(stack))(*arguments))


def test_one_length_for_all_sequences_that_is_not_all_steps(rng):
    stack = Stack(lengths=(7, 7, 7))
    operands, cotangents = stack.draw(rng)

    def function(*operands):
        return rnn.lstm(*operands, jnp.full(stack.batch, 7, jnp.int32), *stack.static)

    expected, _ = stack.expected(operands, cotangents)
    operands[0][:, 7:] = np.nan
    assert_all_close(jax.jit(for_cuda(function))(*operands), expected)


@pytest.mark.every_jax
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_our_kernels_run_and_cudnn_does_not(around, cuda_module):
    accelerated = for_cuda(around(lambda *operands: DEEP(*operands)))
    gradient = gradient_of(accelerated)
    for function, kernel in [(accelerated, FORWARD_KERNEL), (gradient, BACKWARD_KERNEL)]:
        assert sites(function, *DEEP.types()) == ["taken: as lstm (layers: 2, directions: 2)"]
        text = lowered(function, *DEEP.types())
        assert kernel in text
        assert "dnn_rnn" not in text


def test_it_is_taken_in_the_step_of_another_recurrence():
    stack = Stack()

    def function(x, h, c, weights):
        def step(summary, x):
            summary = jnp.tanh(summary @ jnp.eye(stack.hidden) + stack(x, h, c, weights)[1][0])
            return summary, summary

        return lax.scan(step, h[0], jnp.stack([x] * 9))

    (site,) = sites(gradient_of(for_cuda(function)), *stack.types())
    assert site.startswith("taken")


@pytest.mark.parametrize(
    ("precision", "default", "uses_tf32"),
    [(None, None, True), (None, "highest", False), ("highest", None, False), ("high", None, True)],
)
def test_tf32_is_used_only_where_cudnn_may(precision, default, uses_tf32, cuda_module):
    stack = Stack(precision=precision)

    def function(*operands):
        with jax.default_matmul_precision(default):
            return stack(*operands)

    with jax.default_matmul_precision("bfloat16"):  # which `rnn.lstm` would refuse
        text = lowered(for_cuda(function), *stack.types())
    assert f"tf32 = {str(uses_tf32).lower()}" in text
    assert ("HIGHEST" in text) != uses_tf32


def _with_doubled_gradients(function):
    def backward(*arguments):
        *gradients, _ = rnn.lstm_bwd(*arguments)
        return *(2 * gradient for gradient in gradients), None

    wrapped = jax.custom_vjp(function, nondiff_argnums=STATIC)
    wrapped.defvjp(rnn.lstm_fwd, backward)
    return wrapped


def _with_swapped_gradients(function):
    def backward(*arguments):
        dx, dh, dc, d_weights, _ = rnn.lstm_bwd(*arguments)
        return dx, dc, dh, d_weights, None

    wrapped = jax.custom_vjp(function, nondiff_argnums=STATIC)
    wrapped.defvjp(rnn.lstm_fwd, backward)
    return wrapped


@pytest.mark.every_jax
@pytest.mark.parametrize("with_rule", [_with_doubled_gradients, _with_swapped_gradients])
def test_jaxs_function_with_another_rule_is_left(with_rule):
    function = for_cuda(functools.partial(Stack(), lstm=with_rule(rnn.lstm.fun)))
    expected = ["left: its custom VJP is not cuDNN's backward pass alone"]
    assert sites(function, *Stack().types()) == expected
    assert "rnn_bwd" in str(jax.make_jaxpr(gradient_of(function))(*Stack().types()))


@pytest.mark.every_jax
def test_a_users_rule_around_the_call_stays(rng):
    stack = Stack()
    wrapped = jax.custom_vjp(rnn.lstm, nondiff_argnums=STATIC)  # It has JAX's name and file.
    wrapped.defvjp(
        lambda *arguments: (rnn.lstm(*arguments), arguments[:4]),
        lambda *arguments: (*arguments[-2], None),  # The "gradients" are the operands.
    )
    operands, cotangents = stack.draw(rng)
    function = for_cuda(functools.partial(stack, lstm=wrapped))
    results, gradients = jax.jit(both_passes(function))(operands, cotangents)
    assert_all_close(results, stack.expected(operands, cotangents)[0])
    jax.tree.map(assert_equal, gradients, operands)


@pytest.mark.every_jax
def test_after_a_derivative_it_is_taken_only_if_no_backward_pass_follows(rng):
    stack = Stack()
    operands, cotangents = stack.draw(rng)
    expected = ["left: cuDNN's backward pass reads it; put accelerate inside grad"]
    assert sites(for_cuda(gradient_of(stack)), *operands) == expected
    results = jax.jit(for_cuda(lambda *operands: jax.vjp(stack, *operands)[0]))(*operands)
    assert_all_close(results, stack.expected(operands, cotangents)[0])


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        (Stack(layers=2, dropout=0.5), "it has dropout"),
        (Stack(time=3), "pays from 6 steps on"),
        (Stack(hidden=2048), "fit on chip"),
        (Stack(hidden=1024, batch=1024), "with so many sequences and weights"),
    ],
)
def test_what_would_differ_or_not_gain_is_left(stack, reason):
    for function in (for_cuda(stack), gradient_of(for_cuda(stack))):
        (site,) = sites(function, *stack.types())
        assert site.startswith("left") and reason in site
        assert "rnn_fwd" in str(jax.make_jaxpr(function)(*stack.types()))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, h, c, weights: (x.astype(jnp.bfloat16), h, c, weights),
        lambda x, h, c, weights: (x, h[0], c[0], weights),
        lambda x, h, c, weights: (x, h, c, lax.pad(weights, 0.0, [(0, 1, 0)])),
    ],
    ids=["dtype", "state", "weights"],
)
def test_operands_that_cudnn_would_misread_are_left(spoil):
    (site,) = sites(for_cuda(lambda *operands: Stack()(*spoil(*operands))), *Stack().types())
    assert site.startswith("left: cuDNN's LSTM of these sizes does not take")


@pytest.mark.parametrize("platform", ["cpu", "rocm"])
def test_it_is_left_on_other_platforms(platform):
    """MIOpen has its gates in another order."""
    (site,) = sites(jaxops.accelerate(Stack(), platform=platform), *Stack().types())
    assert site.startswith("left")
