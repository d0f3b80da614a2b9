"""New pickles name public modules, and the modules that old ones name are aliases."""

import importlib
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.linen
import jaxops.nnx
from jaxops._src.core import pickles
from tests.tolerance import assert_equal

pytestmark = [pytest.mark.quick, pytest.mark.every_jax]


def run_fresh(program, given=b""):
    child = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
    return child.stdout.decode().strip()


@pytest.mark.parametrize("module", [jaxops, jaxops.sparse, jaxops.nnx, jaxops.linen])
def test_public_classes_pickle_under_their_public_module(module):
    exported = [getattr(module, name) for name in module.__all__]
    classes = [one for one in exported if isinstance(one, type)]
    assert {cls.__module__ for cls in classes} == {module.__name__}
    pickled = pickle.dumps(classes)
    assert b"_src" not in pickled
    assert pickle.loads(pickled) == classes


def test_parameters_states_and_ids_pickle_without_private_names():
    params = jaxops.init_rnn(jax.random.key(0), "lstm", 3, 4)
    table = np.ones((3, 2), np.float32)
    optimizer_state = jaxops.sparse.adam(0.1).init(table)
    trees = jax.device_get(
        [
            params,
            jaxops.LSTMState(table, table),
            optimizer_state,
            jaxops.sparse.CombinedState(
                *[optimizer_state] * len(jaxops.sparse.CombinedState._fields)
            ),
            jaxops.pack_bags([[0, 2], [1]]),
            jaxops.group(np.int32([2, 0, 2]), 3),
        ]
    )
    pickled = pickle.dumps(trees)
    assert b"_src" not in pickled
    jax.tree.map(assert_equal, pickle.loads(pickled), trees)


def test_a_new_pickle_of_a_module_opens_before_jaxops_is_imported():
    pickled = pickle.dumps(jaxops.nnx.GRU(3, 4, rngs=nnx.Rngs(0)))
    printed = run_fresh("import pickle, sys; print(type(pickle.load(sys.stdin.buffer)))", pickled)
    assert printed == "<class 'jaxops.nnx.GRU'>"


def test_every_alias_leads_to_the_present_object():
    for old, (present, names) in pickles._MOVED.items():
        module = importlib.import_module(f"jaxops._src.{present}")
        for name in names:
            reference = f"cjaxops._src.{old}\n{name}\n.".encode()  # pickle's opcode GLOBAL
            assert pickle.loads(reference) is getattr(module, name)


def test_the_aliases_need_no_import_hook_and_no_flax():
    program = """
import sys, jax
hooks = list(sys.meta_path)
import jaxops
for name, module in list(sys.modules.items()):
    if name.startswith("jaxops"):
        getattr(module, "__file__", None), getattr(module, "anything", None)
print(sys.meta_path == hooks, "flax" in sys.modules)
"""
    assert run_fresh(program) == "True False"
