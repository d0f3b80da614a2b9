"""Code that works on a pytree's leaves must not take a RowGradient's ids for numbers."""

import copy
import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxops import sparse
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_equal

# Users have the standard promotion, which would let integers through.
pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]

TABLE = np.ones((3, 1), np.float32)
EXPECTED = np.float32([[4], [0], [1]])
OURS = r"a RowGradient holds ids.* jaxops\.sparse\.combine"
OF_THE_GUARD = "key<fry>|abstract method real"  # JAX's own errors
OF_THE_STRUCTURE = "RowGradient"


def gradient(factor=1):
    return sparse.embedding_grad(factor * np.float32([[1], [4]]), TABLE, [2, 0])


def over_examples(collective):
    return lambda g: jax.vmap(lambda: collective(g, "i"), axis_size=2, axis_name="i")()


def quarter_of_floats(leaf):
    return leaf / 4 if eqx.is_inexact_array(leaf) else leaf


MISUSES = {
    "adam": (lambda g: optax.adam(1).update(g, optax.adam(1).init(TABLE)), OF_THE_STRUCTURE),
    "sgd": (lambda g: optax.sgd(1).update(g, optax.sgd(1).init(TABLE)), OF_THE_GUARD),
    "clip": (lambda g: optax.clip_by_global_norm(1).update(g, optax.EmptyState()), OF_THE_GUARD),
    "norm": (optax.tree.norm, OF_THE_GUARD),
    "apply_updates": (lambda g: optax.apply_updates(jnp.asarray(TABLE), g), OURS),
    "equinox": (lambda g: eqx.apply_updates(jnp.asarray(TABLE), g), OF_THE_STRUCTURE),
    "step": (lambda g: jax.tree.map(lambda p, g: p - 0.1 * g, TABLE, g), OURS),
    "step, swapped": (lambda g: jax.tree.map(lambda g, p: p - g, g, TABLE), OF_THE_STRUCTURE),
    "square": (lambda g: jax.tree.map(jnp.square, g), OF_THE_GUARD),
    "add": (lambda g: jax.tree.map(jnp.add, g, g), OF_THE_GUARD),
    "with paths": (lambda g: jax.tree.map_with_path(lambda _, a: 2 * a, g), OF_THE_GUARD),
    "floats only": (lambda g: jax.tree.map(quarter_of_floats, g), OURS),
    "floats only, with paths": (
        lambda g: jax.tree.map_with_path(lambda _, leaf: quarter_of_floats(leaf), g),
        OURS,
    ),
    "filter": (lambda g: eqx.filter(g, eqx.is_inexact_array), OURS),
    "psum": (over_examples(lax.psum), OF_THE_GUARD),
    "pmean": (over_examples(lax.pmean), OF_THE_GUARD),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", MISUSES)
def test_misuse_raises(name, wrap):
    misuse, message = MISUSES[name]
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        wrap(misuse)(gradient())


def test_it_raises_for_an_installed_caller():
    source = "jax.tree.map(quarter_of_floats, gradient())"
    with pytest.raises(TypeError, match=OURS):
        exec(compile(source, "/lib/site-packages/trainer.py", "exec"))


def on_each_device(use, check_vma):
    def run(ids):
        table = lax.pcast(TABLE, "data", to="varying")
        return use(sparse.embedding_grad(np.ones((len(ids), 1), np.float32), table, ids))

    specs = {"in_specs": jax.P("data"), "out_specs": jax.P(), "check_vma": check_vma}
    with jax.set_mesh(make_mesh("explicit")):
        ids = jax.device_put(np.ones(4, np.int32), jax.P("data"))
        return jax.jit(jax.shard_map(run, **specs))(ids)


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("collective", "check_vma"),
    [
        *itertools.product([lax.psum, lax.pmean], [True, False]),
        (lax.pmax, True),
        (lax.pmin, True),
    ],
)
def test_ids_are_not_reduced_over_devices(collective, check_vma):
    with pytest.raises(TypeError, match=OURS):
        on_each_device(lambda g: collective(2 * g, "data").norm(), check_vma)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gathered_gradients_can_be_summed_or_mapped(check_vma):
    def use(g):
        stack = lax.all_gather(g, "data", to="invarying")
        return stack.sum().to_dense(), jax.vmap(sparse.RowGradient.to_dense)(stack).sum(0)

    assert_equal(on_each_device(use, check_vma), [[[0], [4], [0]]] * 2)


def first_of_a_stack(g):
    stack = jax.vmap(lambda factor: factor * g)(jnp.float32([1, 2]))
    return jax.tree.map(lambda leaf: leaf[0], stack)


USES = {
    "identity": lambda g: jax.tree.map(lambda leaf: leaf, g),
    "donation": jax.jit(lambda g: g, donate_argnums=0),
    "cond": lambda g: lax.cond(True, lambda g: g, lambda g: g, g),
    "scan": lambda g: lax.scan(lambda g, _: (g, None), g, length=2)[0],
    "stack": first_of_a_stack,
    "checkpoint": jax.checkpoint(lambda g: g),
    "stop_gradient": lax.stop_gradient,
    "device_put": jax.device_put,
    "filter_jit": eqx.filter_jit(lambda g: g),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", USES)
def test_it_passes_through_what_only_moves_it(name, wrap):
    assert_equal(wrap(USES[name])(gradient()).to_dense(), EXPECTED)


def test_copies():
    leaves, structure = jax.tree.flatten(gradient())
    copies = [
        copy.deepcopy(gradient()),
        jax.device_put(jax.device_get(gradient())),
        pickle.loads(pickle.dumps(gradient())),
        pickle.loads(pickle.dumps(structure)).unflatten(leaves),
    ]
    for copied in copies:
        assert_equal(copied.to_dense(), EXPECTED)


def test_another_gradient_is_not_traced_again_and_no_tracer_leaks():
    traces = []

    @jax.jit
    def double(g):
        traces.append(None)
        return 2 * g

    with jax.checking_leaks():
        for factor in (1, 2):
            assert_equal(double(gradient(factor)).to_dense(), 2 * factor * EXPECTED)
    assert len(traces) == 1
