"""One of two processes, with two devices each: `python -m tests.sharding.process PORT NUMBER`."""

import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxops import embedding_bag, pack_bags, sparse
from tests import oracles
from tests.recurrent.problems import Problem, with_gradients
from tests.sharding.meshes import Program
from tests.sparse import oracle
from tests.tolerance import assert_close


def place(tree, spec):
    """Each process hands over only the parts that its own devices hold."""
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), spec)
    return jax.tree.map(
        lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), tree
    )


def train_a_sharded_table(rng):
    table, optimizer = oracle.quarters(rng, (12, 3)), sparse.adagrad(0.5, implementation="native")
    lists = [rng.integers(0, 12, size) for size in rng.integers(0, 5, 8)]

    @jax.jit
    def step(table, bags):
        out = embedding_bag(table, bags, mode="sum", implementation="native")
        gradient = sparse.embedding_bag_grad(out, table, bags, mode="sum")
        return out, optimizer.step(table, optimizer.init(table), gradient)[0]

    results = step(*place((table, pack_bags(lists, shards=4)), jax.P("data")))
    assert [shard.data.shape for shard in results[1].addressable_shards] == [(3, 3)] * 2
    out, new = process_allgather(results, tiled=True)
    bags = pack_bags(lists)
    assert_close(out, oracles.embedding_bag(table, *bags[:2], mode="sum", include_last_offset=True))
    gradient = oracle.bag_gradient(out, table, bags, mode="sum")
    assert_close(
        new, oracle.step("adagrad", table, (0, None, np.full((12, 3), 0.1)), *gradient, 0.5)[0]
    )


def differentiate_an_lstm(rng):
    problem, by_batch = Problem("lstm", batch=8), jax.P(None, "data")
    (x, params, state), lengths, cotangents = arguments = problem.draw(rng)
    inputs = place(x, by_batch), place(params, jax.P()), place(state, by_batch)
    placed = inputs, place(lengths, jax.P("data")), place(cotangents, by_batch)
    program = Program.of(with_gradients(problem.op("native")), *placed)
    assert program.is_native() and 0 < len(program.all_reduces()) <= len(jax.tree.leaves(params))
    results = process_allgather(program.result, tiled=True)
    problem.assert_close(results, problem.expected(*arguments))


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
            train_a_sharded_table(np.random.default_rng(0))
            differentiate_an_lstm(np.random.default_rng(1))
    print(f"process {jax.process_index()} of {jax.process_count()} agrees")
