"""`sparse.lazy` on a mesh."""

import jax
import numpy as np
import optax
import pytest

import jaxops
from jaxops import sparse
from jaxops._src.sparse.lazy import blocks
from tests.cases import ids
from tests.sharding.meshes import DATA, WHOLE, Program, make_mesh
from tests.sparse import oracle
from tests.sparse.lazy.training import dense_stepper
from tests.tolerance import assert_close

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]  # for Optax

ROWS, WIDTH = 52, 4
RULES = {
    "clipped": lambda: optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(0.25, b2=0.875)), 5
    ),
    "adagrad": lambda: optax.adagrad(0.25),
    "dense": lambda: optax.lamb(0.25, b2=0.875),
}


@pytest.mark.parametrize(
    ("kind", "spec", "rule", "block_rows"),
    [
        ("explicit", jax.P("model"), "clipped", 3),
        ("explicit", jax.P("data", "model"), "adagrad", 99),
        ("explicit", jax.P("model"), "dense", 99),
        ("auto", jax.P("model"), "clipped", 3),
        ("auto", jax.P("data", "model"), "adagrad", 3),
        ("shard_map", WHOLE, "clipped", 3),
    ],
    ids=str,
)
def test_a_step_keeps_the_table_and_its_state_divided(
    kind, spec, rule, block_rows, rng, monkeypatch
):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", block_rows * WIDTH)
    tx = RULES[rule]()
    table = oracle.quarters(rng, (ROWS, WIDTH))
    cotangent = oracle.quarters(rng, (8, WIDTH))
    indices = ids(0, ROWS, 8, 2)(rng)
    state = tx.init(table)
    gradient, is_used = oracle.bag_gradient(cotangent, table, indices)
    dense = dense_stepper(tx)(table, state, gradient)

    def step(table, state, cotangent, indices):
        gradient = sparse.grad(lambda t: (jaxops.embedding_bag(t, indices) * cotangent).sum(), True)
        return sparse.lazy(tx, True).step(table, state, gradient(table))

    specs = jax.tree.map(lambda leaf: spec if leaf.ndim else WHOLE, (table, state))
    if kind == "shard_map":
        step = jax.shard_map(step, in_specs=(*specs, DATA, DATA), out_specs=specs)
    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        arguments = jax.device_put((table, state, cotangent, indices), (*specs, DATA, DATA))
        program = Program.of(step, *arguments)

    def check(actual, given, expected):
        if actual.ndim:
            expected = np.where(is_used[:, None], expected, np.asarray(given))
            assert actual.sharding.is_equivalent_to(given.sharding, 2)
        assert_close(actual, expected)

    jax.tree.map(check, program.result, arguments[:2], dense)
    assert spec == WHOLE or not program.holds(ROWS, WIDTH)
