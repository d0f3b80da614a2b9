"""What a step's program holds. Lowering for CUDA needs the CUDA module, but no GPU."""

import math
import re

import jax
import numpy as np
import pytest

from jaxops import sparse
from tests.sparse.oracle import RULES
from tests.transforms.helpers import lowered

pytestmark = [pytest.mark.quick, pytest.mark.every_jax]

ROWS, WIDTH = 1_000_003, 16
TABLE = jax.ShapeDtypeStruct((ROWS, WIDTH), np.float32)
BATCH = jax.ShapeDtypeStruct((7, WIDTH), np.float32), jax.ShapeDtypeStruct((7, 5), np.int32)


def training(rule, implementation=None):
    optimizer = getattr(sparse, rule)(0.1, implementation=implementation)

    def step(table, state, cotangent, ids):
        gradient = sparse.embedding_bag_grad(cotangent, table, ids, implementation=implementation)
        return optimizer.step(table, state, gradient / gradient.norm(implementation=implementation))

    return step, TABLE, jax.eval_shape(optimizer.init, TABLE), *BATCH


@pytest.mark.parametrize("rule", RULES)
def test_only_the_kernel_makes_an_array_as_large_as_the_table(rule, cuda_module):
    makers = []
    for line in lowered(*training(rule)).splitlines():
        # A barrier only passes its arrays on.
        if made := re.search(r"= (stablehlo\.(?!optimization_barrier)\w+(?: @\w+)?)", line):
            shapes = re.findall(r"tensor<((?:\d+x)+)", line.rpartition(" -> ")[2])
            if any(math.prod(map(int, shape.split("x")[:-1])) >= ROWS for shape in shapes):
                makers.append(made[1])
    assert makers == ["stablehlo.custom_call @jaxops_rows_step"]


def test_xla_form_has_no_custom_call(cuda_module):
    assert "@jaxops_" not in lowered(*training("adam", "xla"))


@pytest.mark.parametrize("rule", ["rowwise_adagrad", "adam"])
def test_a_donated_step_needs_no_memory_of_the_size_of_the_table(rule, implementation):
    step, *arguments = training(rule, implementation)
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ROWS
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < ROWS
