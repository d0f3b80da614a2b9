"""Data-parallel programs in plain JAX. Each takes its weights, and a batch along the first axis."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tests.cases import normal
from tests.sharding.meshes import DATA, WHOLE

BATCH, TIME, UNITS = 8, 12, 4


@dataclasses.dataclass
class Plain:
    function: Callable
    weights: tuple[int, ...]
    kernels: set[str]  # on a GPU, in its gradient
    batch: int = BATCH

    def draw(self, rng):
        return normal(rng, self.weights) / 4, normal(rng, (self.batch, TIME, UNITS)) / 2


SPECS = WHOLE, DATA


def over_time(step, first, x):
    return lax.scan(step, first, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def lstm(w, x):
    def step(state, x):
        h, c = state
        i, f, g, o = jnp.split(x @ w[0] + h @ w[1], 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return over_time(step, (jnp.zeros_like(x[:, 0]),) * 2, x)


@jax.custom_vjp
def blunted(v):
    return jnp.tanh(v)


blunted.defvjp(lambda v: (jnp.tanh(v), v), lambda v, g: (g / (1 + abs(v)),))


def with_custom_rules(w, x):
    def step(h, x):
        h = jax.nn.softplus(x) / 2 + blunted(h @ w + x)
        return h, h

    return over_time(step, x[:, 0], x)


def returns(discount, rewards):
    def step(total, reward):
        total = reward + discount * total
        return total, total

    return over_time(step, jnp.zeros_like(rewards[:, 0]), rewards)


def associative(decay, x):
    def compose(early, late):
        return early[0] * late[0], late[0] * early[1] + late[1]

    return lax.associative_scan(compose, (jnp.tanh(x + decay), x), axis=1)[1]


def pendulum(gains, pushes):
    """Its noise differs for each example, and a cost adds up over the batch."""

    def step(state, now):
        angle, cost = state
        push, key = now
        noise = jax.random.uniform(key, angle.shape, jnp.float32)
        angle = jnp.sin(angle * gains) + push + noise
        return (angle, cost + (angle**2).sum() + 1), None

    keys = jax.random.split(jax.random.key(0), TIME)
    first = jnp.zeros_like(pushes[:, 0]), gains.sum()
    angle, cost = lax.scan(step, first, (pushes.swapaxes(0, 1), keys))[0]
    return angle * cost / 256


def until_all_are_small(rates, x):
    """Every example steps until the last is finished."""

    def is_going(state):
        return (abs(state).max(1) > 0.01).any()

    return lax.while_loop(is_going, lambda state: jnp.sin(state * rates), x[:, 0])


def _rows(table, ids):
    """Explicit axes must be told where a gather's result lies."""
    sharding = jax.typeof(ids).sharding
    return table.at[ids].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)


def _added(base, ids, values, method="add"):
    sharding = jax.typeof(base).sharding
    update = lambda *arrays: getattr(arrays[0].at[arrays[1]], method)(arrays[2])  # noqa: E731
    if sharding.mesh.explicit_axes:
        update = jax.sharding.auto_axes(update, out_sharding=sharding)
    return update(base, ids, values)


def lookup(table, sources, targets):
    return _rows(table, sources) ** 2


def bags(table, sources, targets):
    return _rows(table, sources).sum(1)


def messages(table, sources, targets):
    return _added(jnp.zeros_like(table), targets, _rows(table, sources))


def scores(table, sources, targets):
    return (_rows(table, sources) * _rows(table, targets)).sum(-1)


def maxima(table, sources, targets):
    return _added(table, targets, _rows(table, sources), "max")


def in_each_graph(layer):
    def mapped(table, sources, targets):
        return jax.vmap(lambda *ids: layer(table * (1 + ids[0][0] % 2), *ids))(sources, targets)

    return mapped


def _pooled(x, sources, targets):
    return x.at[targets].max(x[sources])


def _attended(x, sources, targets):
    logits = (x[targets] * x[sources]).sum(-1) / 64
    powers = jnp.exp(logits - jax.ops.segment_max(logits, targets, len(x))[targets])
    weights = powers / jax.ops.segment_sum(powers, targets, len(x))[targets]
    return jax.ops.segment_sum(weights[:, None] * x[sources], targets, len(x))


# Each takes a table, and two arrays of ids that are [batch, entries]. With the op that it becomes.
SUMS = {
    "lookup": (lookup, "index_select"),
    "bags": (bags, "embedding_bag"),
    "messages": (messages, "gather_reduce"),
    "scores": (scores, "gather_dot"),
    "maxima": (maxima, "gather_reduce"),
    "maxima_in_each_graph": (in_each_graph(_pooled), "segment_max"),
    "attention_in_each_graph": (in_each_graph(_attended), "gather_attention"),
}

CELL = {"jaxops_cell_forward", "jaxops_cell_backward"}
SCAN = {"jaxops_scan_forward", "jaxops_scan_backward"}
LOOPS = {
    "lstm": Plain(lstm, (2, UNITS, 4 * UNITS), CELL),
    "custom_rules": Plain(with_custom_rules, (UNITS, UNITS), CELL),
    "returns": Plain(returns, (UNITS,), SCAN),
    "associative": Plain(associative, (UNITS,), SCAN),
    "pendulum": Plain(pendulum, (UNITS,), {"jaxops_loop_kernel"}),
}
