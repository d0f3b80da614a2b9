"""What the CUDA program holds. These tests need the CUDA module, but no GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.transforms.helpers import draw_batch, lowered

pytestmark = [pytest.mark.quick, pytest.mark.every_jax, pytest.mark.usefixtures("cuda_module")]


def test_default_is_native_at_every_order(case, rng):
    floats, integers = case.draw(rng)
    function = lambda *arguments: jnp.sin(case.op(None)(*arguments)).sum()  # noqa: E731
    for order in range(3):
        text = lowered(function, *floats, *integers)
        is_lookup = order == 0 and case.name.startswith(("embedding", "select"))
        assert is_lookup or re.search(
            "custom_call @jaxops_(rows_map|rows_dot|attention|scan)", text
        )
        assert "stablehlo.scatter" not in text
        assert "callback" not in text

        def function(*arguments, inner=function):
            return sum(jnp.sin(g).sum() for g in jax.grad(inner, range(len(floats)))(*arguments))


@pytest.mark.parametrize(("ids", "is_native"), [(2**14, False), (2**14 + 1, True)])
def test_the_default_leaves_small_lookups_to_xla(ids, is_native):
    text = lowered(jaxops.embedding, jnp.zeros((9, 64)), jnp.zeros(ids, np.int32))
    assert ("@jaxops_rows_map" in text) == is_native


def test_xla_form_has_no_custom_call(case, rng):
    floats, integers = case.draw(rng)
    assert "custom_call @jaxops_" not in lowered(case.op("xla"), *floats, *integers)


def test_vmap_adds_no_loop_and_no_launch(case, rng):
    op, batch = case.op("native"), draw_batch(case, rng)
    text = lowered(jax.vmap(op), *batch)
    single = lowered(op, *(array[0] for array in batch))
    assert "stablehlo.while" not in text
    assert text.count("@jaxops_rows_map") == single.count("@jaxops_rows_map")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_no_array_is_as_large_as_the_entries_rows_or_a_copied_table(mode):
    table, ids = jnp.zeros((1009, 256)), jnp.zeros((7, 5003), np.int32)

    def loss(table, ids):
        lookup = lambda ids: jaxops.embedding_bag(table, ids, [0, 10, 90], mode=mode)  # noqa: E731
        return jax.vmap(lookup)(ids).sum()

    text = lowered(jax.value_and_grad(loss), table, ids)
    arrays = re.findall(r"tensor<((?:\d+x)+)[a-z]+(\d+)>", text)
    sizes = [np.prod([*map(int, dims.split("x")[:-1])]) * int(bits) // 8 for dims, bits in arrays]
    # 4 MiB is the most that a call reserves for small tiles.
    assert max(sizes) < 40 * ids.size + (4 << 20) < 7 * table.nbytes


def test_winners_are_stored_only_for_a_derivative():
    data, ids = jnp.zeros((11, 5)), jnp.zeros(11, np.int32)

    def count_winners(function):
        calls = [
            line for line in lowered(function, data).splitlines() if "@jaxops_rows_map" in line
        ]
        return sum("7x1x5xi32" in line.split("->")[-1] for line in calls)

    def largest(data):
        return jaxops.segment_max(data, ids, 7).sum()

    assert count_winners(largest) == 0
    assert count_winners(jax.grad(largest)) == 1
    assert count_winners(lambda x: jax.jvp(largest, [x], [x])[0]) == 0
    assert count_winners(jax.grad(lambda x: jaxops.segment_sum(x, ids, 7).sum())) == 0


@pytest.mark.parametrize("op", [jaxops.index_add, jaxops.index_update])
def test_writes_alias_their_base(op):
    text = lowered(op, jnp.zeros((9, 4)), jnp.zeros(3, np.int32), jnp.zeros((3, 4)))
    assert "output_operand_alias" in text


def test_other_dtypes_fall_back_quietly_unless_native_is_demanded():
    data, ids = jnp.zeros(4, np.int8), jnp.zeros(4, np.int32)
    assert "@jaxops_rows_" not in lowered(lambda x: jaxops.segment_max(x, ids, 2), data)
    with pytest.raises(ValueError, match=r"segment_max: .*no native kernels for int8"):
        lowered(lambda x: jaxops.segment_max(x, ids, 2, implementation="native"), data)


def test_calls_name_the_op_that_they_serve():
    def loss(table, weights, ids):
        bags = jaxops.embedding_bag(table, ids, per_sample_weights=weights, scale_grad_by_freq=True)
        return jnp.sin(jaxops.repeat_interleave(bags, ids[:, 0], 0, output_size=9)).sum()

    arguments = jnp.zeros((7, 4)), jnp.zeros((3, 5)), jnp.zeros((3, 5), np.int32)
    text = lowered(jax.grad(loss, (0, 1)), *arguments)
    assert set(re.findall(r'@jaxops_rows_(\w+)\(.*\bop = "(\w+)"', text)) == {
        *((target, "embedding_bag") for target in ("map", "dot", "duplicates")),
        *((target, "repeat_interleave") for target in ("map", "offsets")),
    }
