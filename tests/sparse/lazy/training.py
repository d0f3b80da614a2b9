"""A small model under `sparse.lazy`, and its oracle: float64 Optax with the unused rows put back.

The two tables and the dense parameter have one shape, so that nothing can be told by shape alone.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from jaxops import sparse
from tests.sparse import oracle
from tests.tolerance import assert_close, wide

ROWS, WIDTH = 11, 4
TABLES = {"dense": False, "items": True, "users": True}
NAMES = ["items", "users"]
# With duplicates and ids out of range. Rows leave and come back, and rows 9 and 10 are never used.
STEPS = np.array(
    [
        [[0, 3, 3, 7, ROWS, 5], [1, 1, 1, 2, -1, 8]],
        [[1, 2, 2, 7, 4, -5], [0, 8, 3, 3, 6, 99]],
        [[0, 0, 5, 4, 8, 6], [2, 1, 7, 7, 5, 4]],
    ],
    np.int32,
)


def draw_params(dtype=np.float32):
    rng = np.random.default_rng(0)
    params = {name: oracle.quarters(rng, (ROWS, WIDTH)) + 1 / 8 for name in TABLES}
    return {
        name: array.astype(dtype if TABLES[name] else np.float32) for name, array in params.items()
    }


def draw_batches():
    """Each step's ids and cotangents for both tables, and the dense parameter's gradient."""
    rng = np.random.default_rng(1)
    return [
        (ids, oracle.quarters(rng, (*ids.shape, WIDTH)), oracle.quarters(rng, (ROWS, WIDTH)))
        for ids in STEPS
    ]


def sparse_gradients(params, batch):
    ids, cotangents, dense = batch
    gradients = {"dense": dense}
    for index, name in enumerate(NAMES):
        table = params[name]
        cotangent = cotangents[index].astype(table.dtype)
        gradients[name] = sparse.embedding_grad(cotangent, table, ids[index])
    return gradients


def dense_gradients(batch):
    """And which rows of each table were looked up."""
    ids, cotangents, dense = batch
    gradients = {"dense": wide(dense)}
    is_used = {}
    for index, name in enumerate(NAMES):
        table = np.zeros((ROWS, WIDTH))
        gradients[name], is_used[name] = oracle.embedding_gradient(
            cotangents[index], table, ids[index]
        )
    return gradients, is_used


def unused_elements(path, shape, is_used):
    """Of a parameter or a leaf of the state."""
    if shape == (3 * ROWS * WIDTH,):  # as under `optax.flatten`
        rows = np.concatenate([np.ones(ROWS, bool), *(is_used[name] for name in NAMES)])
        return ~np.repeat(rows, WIDTH)
    if "projector" in jax.tree_util.keystr(path):  # GaLore's is a basis, and no state of the rows.
        return np.zeros(shape, bool)
    for name in NAMES:
        if name in jax.tree_util.keystr(path) and ROWS in shape:
            rows = is_used[name].reshape([size if size == ROWS else 1 for size in shape])
            return np.broadcast_to(~rows, shape)
    return np.zeros(shape, bool)


def on_host(tree):
    def convert(leaf):
        is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(convert, tree)


def no_options(gradients):
    return {}


def dense_stepper(tx, options=no_options, dtype=np.float64):
    """`options` gives the keywords of `tx.update` from the dense gradients."""

    @jax.jit
    def update(params, state, gradients):
        updates, state = tx.update(gradients, state, params, **options(gradients))
        return optax.apply_updates(params, updates), state

    def widened(leaf):
        is_real = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return np.asarray(leaf).astype(dtype) if is_real else leaf

    def step(params, state, gradients):
        with jax.enable_x64(dtype == np.float64):
            return on_host(update(*jax.tree.map(widened, (params, state, gradients))))

    return step


def assert_lazy_step(new, old, dense, is_used, terms=64):
    """Each is (parameters, state). `dense` is Optax's step from `old`."""
    old = dict(jax.tree.leaves_with_path(on_host(old)))
    assert jax.tree.structure(new) == jax.tree.structure(dense)
    pairs = zip(jax.tree.leaves_with_path(on_host(new)), jax.tree.leaves(dense), strict=True)
    for (path, actual), expected in pairs:
        is_unused = unused_elements(path, actual.shape, is_used)
        if is_unused.any():
            assert actual.dtype == old[path].dtype
            assert actual[is_unused].tobytes() == old[path][is_unused].tobytes(), path
        at_random = actual.dtype.itemsize == 2
        assert_close(actual[~is_unused], expected[~is_unused], terms, at_random=at_random)


def check_training(
    tx, params=None, state=None, batches=None, options=no_options, terms=64, dtype=np.float64
):
    """Compares each step with the oracle's from the same start. `dtype` is the oracle's."""
    optimizer = sparse.lazy(tx, TABLES)
    params = draw_params() if params is None else params
    state = jax.jit(optimizer.init)(params) if state is None else state
    dense_step = dense_stepper(tx, options, dtype)

    @jax.jit
    def step(params, state, batch, dense):
        return optimizer.step(params, state, sparse_gradients(params, batch), **options(dense))

    for batch in batches or draw_batches():
        gradients, is_used = dense_gradients(batch)
        new = step(params, state, batch, gradients)
        dense = dense_step(params, state, gradients)
        assert_lazy_step(new, (params, state), dense, is_used, terms)
        params, state = new
    return params, state


def dense_tables(tx, options=no_options):
    """Those whose step `explain` calls dense, with its reasons."""
    optimizer = sparse.lazy(tx, TABLES)
    params = draw_params()

    def step(params, state, batch):
        keywords = options(jax.tree.map(jnp.ones_like, params))
        return optimizer.step(params, state, sparse_gradients(params, batch), **keywords)

    state = jax.eval_shape(optimizer.init, params)
    report = jaxops.explain(step, params, state, draw_batches()[0])
    return {row.op: row.reason for row in report.rows if row.form == "dense"}
