"""Cells for the tests. Each takes what it closes over first."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from jaxops._src.flax import slstm


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvps(lambda tangent, _, x: tangent / (1 + 10 * abs(x)) ** 2)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-0.5, 0.5),))

ACTIVATIONS = (
    "relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu log_sigmoid leaky_relu "
    "hard_sigmoid hard_silu hard_tanh elu celu selu gelu squareplus mish tanh identity log1mexp"
)
FUNCTIONS = (
    "exp exp2 expm1 log log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh "
    "arcsinh arccosh arctanh floor ceil round abs sign square negative reciprocal copy"
)
UNARY = [
    *(getattr(nn, name) for name in ACTIVATIONS.split()),
    *(getattr(jnp, name) for name in FUNCTIONS.split()),
    *(lax.erf, lax.erfc, lax.rsqrt, lax.round, lax.stop_gradient, spike, clip_gradient),
    *(functools.partial(lax.integer_pow, y=power) for power in (0, 3, -2, 11)),
    functools.partial(nn.gelu, approximate=False),
    jax.checkpoint(jnp.sin),
    lambda x: jnp.where(jnp.isfinite(x), x, -jnp.inf),
]
# Stored exports hold random cells, so those draw only from the functions above.
_DRAWN = len(UNARY)
UNARY += [jnp.log2, jnp.log10]
UNARY += [functools.partial(f, accuracy=lax.AccuracyMode.HIGHEST) for f in (lax.exp, lax.logistic)]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum, jnp.power),
    *(jnp.arctan2, jnp.logaddexp, jnp.fmod),
    lambda x, y: jnp.clip(x, -1, y),
    lambda x, y: lax.clamp(-jnp.ones_like(x), x, y),
    lambda x, y: jnp.where((x < y) & ~(x <= -1) | (x == 2), x, 2 * y),
    lambda x, y: jnp.where((x > y) ^ (x >= 1) ^ (y != 0), 1, 0).astype(x.dtype) * x,
]


def special_values(rng, shape):
    """Ties, bounds and saturation."""
    special = rng.choice([0, 1, -1, 2, 0.5, -2.5, 3, -3, 6, 20, -20, np.nan], shape)
    return np.where(rng.random(shape) < 0.7, special, rng.integers(-64, 64, shape) / 32)


def of_functions(first):
    """Each of its four states is one function of the inputs."""
    every = [*(lambda x, _, f=f: f(x) for f in UNARY), *BINARY]
    own = [every[(first + i) % len(every)] for i in range(4)]
    return lambda _, state, x, products: tuple(f(x[i], x[4 + i]) for i, f in enumerate(own))


def random_cell(seed):
    """Each result is squashed, so that errors do not grow."""
    rng = np.random.default_rng(seed)
    steps = [
        (rng.integers(_DRAWN), rng.integers(len(BINARY)), rng.integers(1, 9, 2)) for _ in range(8)
    ]

    def cell(closure, state, inputs, products):
        vector, scalar = closure
        gain = nn.sigmoid(vector * scalar)[None] + jnp.zeros_like(state[0])
        values = [*map(nn.sigmoid, (*state, *inputs, *products)), gain, gain + scalar**2]
        for unary, binary, (i, j) in steps:
            value = 0.2 + 0.5 * nn.sigmoid(BINARY[binary](values[-i], values[-j] + 0.25))
            function = UNARY[unary]
            values.append(nn.sigmoid(function(value + int(function is jnp.arccosh))))
        return values[-1] * values[-3] + values[0] * values[4], values[-2] + values[5] * values[3]

    return cell


def lstm(_, state, inputs, products):
    i, f, g, o = map(jnp.add, inputs, products)
    c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def peepholes(closure, state, inputs, products):
    """Its closure has a vector for each gate, a mask for each sequence, and a scalar."""
    vectors, mask, gain = closure
    gates = [x + vector[None] * state[1] for x, vector in zip(inputs, vectors, strict=True)]
    h, c = lstm(None, state, gates, products)
    return jnp.where(mask > -0.5, h, state[0]), c * nn.sigmoid(gain)


def gated(_, state, inputs, products):
    """With any number of gates. The last one's input and product are apart, as in a GRU."""
    gates = [nn.sigmoid(x + product) for x, product in zip(inputs, products, strict=True)]
    keep = sum(gates) / len(gates)
    return (keep * state[0] + (1 - keep) * jnp.tanh(inputs[-1] + gates[0] * products[-1]),)


def spiking(closure, state, inputs, products):
    potential = 0.75 * state[1] * (1 - state[0]) + clip_gradient(inputs[0] + products[0])
    return above(potential, closure[0]), potential


@jax.custom_jvp
def above(x, threshold):
    return spike(x - threshold[None])


@above.defjvp
def _above_jvp(primals, tangents):
    slope = nn.sigmoid(primals[0] - primals[1][None]) / 4
    return above(*primals), slope * (tangents[0] - tangents[1][None])


def nan_at_zero(_, state, inputs, products):
    """As in the padding of time and of the units."""
    return (jnp.tanh(jnp.log(inputs[0] ** 2) / 8 + products[0]) * inputs[0] / inputs[0],)


def linear(_, state, inputs, products):
    """It has nothing to save."""
    return (inputs[0] + products[0] / 2,)


def layer_norm_gru(closure, state, inputs, products):
    gates = jnp.concatenate([*map(jnp.add, inputs, products)], -1)
    r, z, n = jnp.split(nn.standardize(gates) * (1 + closure[0][None] / 2), 3, -1)
    return (nn.sigmoid(z) * state[0] + nn.sigmoid(-z) * jnp.tanh(nn.sigmoid(r) * n),)


def layer_norm_lstm(_, state, inputs, products):
    """It has more sums at once than one exchange takes, and sums that wait for others."""

    def normalized(x):
        return (x - x.mean(1)[:, None]) * lax.rsqrt(x.var(1) + 0.25)[:, None]

    gates = [*map(normalized, inputs)], [*map(normalized, products)]
    h, c = lstm(None, state, *gates)
    return h * nn.sigmoid(normalized(c)), c


def mixing(closure, state, inputs, products):
    """No kernel runs it."""
    return (nn.softmax(inputs[0] + products[0] * closure[0][None]) + state[0][:, ::-1] / 2,)


# Each with its gates, its states, and the shapes of its closure.
CELLS = {
    "lstm": (lstm, 4, 2, []),
    "slstm": (lambda _, *arguments: slstm.cell(*arguments), 4, 4, []),
    "peepholes": (peepholes, 4, 2, [(4, "h"), ("b", "h"), ()]),
    **{f"{gates} gates": (gated, gates, 1, []) for gates in range(1, 9)},
    "spiking": (spiking, 1, 2, [("h",)]),
    "nan at zero": (nan_at_zero, 1, 1, []),
    "linear": (linear, 1, 1, []),
    "layer norm gru": (layer_norm_gru, 3, 1, [("3h",)]),
    "layer norm lstm": (layer_norm_lstm, 4, 2, []),
    "mixing": (mixing, 1, 1, [("h",)]),
    **{f"random {seed}": (random_cell(seed), 2, 2, [("h",), ()]) for seed in range(6)},
}
