"""`python -m tests.stored FOLDER` stores a new format's files. It needs both modules, but no GPU.

Run it on the oldest jax, whose exports every later one can load.
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
from flax import nnx, serialization

import jaxops
import tests.conftest  # noqa: F401 (so that XLA rounds as it will in the tests)
from tests.stored import programs


def store_exports(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Else they hold our paths.
    for name, program in programs.PROGRAMS.items():
        for platform in program.platforms:
            (folder / f"{name}.{platform}.export").write_bytes(program.export(platform).serialize())


def store_checkpoints(folder, checkpointer):
    """Beside each are its arrays, and what the release made of them."""

    def store(name, state, use):
        checkpointer.save(folder / name, state)
        checkpointer.wait_until_finished()
        facts = {"saved": jax.tree.map(np.array, state)}
        arrays = programs.by_path(facts | {"next": use()})
        (folder / f"{name}.msgpack").write_bytes(serialization.msgpack_serialize(arrays))

    variables = programs.linen_variables(jax.random.key(0))
    store("linen", variables, lambda: programs.linen_outputs(variables))
    combined = programs.combined_step(programs.combined_start(0))
    store("combined", combined, lambda: programs.combined_step(combined))
    for rule in programs.RULES:
        nodes = programs.training(rule, programs.nnx_modules(0))
        programs.train(**nodes)

        def resume(nodes=nodes):
            programs.train(**nodes)
            return nnx.state(nodes)

        store(f"nnx_{rule}", nnx.state(nodes), resume)


def store_pickles(folder):
    """A pickle names each class by its module."""
    params = jaxops.init_rnn(jax.random.key(0), "lstm", 3, 4)
    model, table = programs.nnx_modules(0), np.ones((3, 2), np.float32)
    trees = {
        "params": params,
        "state": jaxops.lstm(programs.X, params)[1],
        "optimizer_state": jaxops.sparse.adam(0.1).init(table),
        "bags": jaxops.pack_bags([[0, 2], [1]]),
        "groups": jaxops.group(np.int32([2, 0, 2]), 3),
        "combined": programs.combined_step(programs.combined_start(0)),
    }
    (folder / "trees.pickle").write_bytes(pickle.dumps(jax.device_get(trees)))
    (folder / "nnx.pickle").write_bytes(pickle.dumps((model, programs.nnx_outputs(model))))


folder = Path(sys.argv[1]).resolve()
folder.mkdir()
store_exports(folder)
jax.config.update("jax_numpy_dtype_promotion", "standard")
with orbax.checkpoint.StandardCheckpointer() as checkpointer:
    store_checkpoints(folder, checkpointer)
store_pickles(folder)
