"""What the CUDA program holds. These tests need the CUDA module, but no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.transforms.helpers import lowered

pytestmark = [pytest.mark.quick, pytest.mark.every_jax, pytest.mark.usefixtures("cuda_module")]

X = np.zeros((3, 9, 2), np.float32)
PARAMS = [[jaxops.RNNWeights(np.zeros((2, 32), np.float32), np.zeros((8, 32), np.float32))] * 2]


def calls(function, *arguments):
    """Each custom call's pass, attributes, operands and results. There must be no loop."""
    text = lowered(function, *arguments)
    assert "stablehlo.while" not in text
    pattern = (
        r"custom_call @jaxops_recurrence_(\w+)\(.*options = \{(.*?)\}.* : \((.*)\) -> \((.*)\)"
    )
    shapes = functools.partial(re.findall, r"tensor<(\w+)>")
    return [
        (name, a, shapes(ins), shapes(outs)) for name, a, ins, outs in re.findall(pattern, text)
    ]


def loss(x, params, **options):
    return jnp.sin(jaxops.lstm(x, params, **options)[0]).sum()


def saves(call):
    return call[3][1] != "0xi32"


def test_only_a_gradient_saves_anything():
    assert [saves(call) for call in calls(loss, X, PARAMS)] == [False]
    assert [saves(call) for call in calls(lambda *a: jax.vjp(loss, *a)[0], X, PARAMS)] == [False]
    remat = calls(jax.value_and_grad(jax.checkpoint(loss)), X, PARAMS)
    assert sorted(saves(call) for call in remat if call[0] == "forward") == [False, True]


@pytest.mark.parametrize(
    ("axes", "y"),
    [((0, None), "1x21x9x2x8xf32"), ((None, 0), "7x3x9x2x8xf32")],
    ids=["x", "params"],
)
def test_vmap_adds_to_the_batch_or_to_the_models(axes, y):
    arguments = [
        tree if axis is None else jax.tree.map(lambda array: np.stack([array] * 7), tree)
        for tree, axis in zip((X, PARAMS), axes, strict=True)
    ]
    outside = jax.grad(lambda *arguments: jax.vmap(loss, axes)(*arguments).sum(), 1)
    for function in (outside, jax.vmap(jax.grad(loss, 1), axes)):
        forward, backward = calls(function, *arguments)
        assert forward[3][0] == backward[2][0] == y


def test_a_shared_weight_has_no_gradient_for_each_example():
    function = jax.grad(lambda x, params: jax.vmap(loss, (0, None))(x, params).sum(), 1)
    assert "7x2x8x8x4" not in lowered(function, np.stack([X] * 7), PARAMS)


@pytest.mark.parametrize(
    ("default", "precision", "tf32"),
    [
        (None, None, "true"),
        ("highest", None, "false"),
        ("float32", "high", "true"),
        (None, lax.Precision.HIGHEST, "false"),
        (None, ("default", "highest"), "false"),
        ("F32_F32_F32", None, "false"),
        ("highest", lax.DotAlgorithmPreset.TF32_TF32_F32, "true"),
    ],
)
def test_precision_means_what_it_means_for_dot(default, precision, tf32):
    def function(x):
        with jax.default_matmul_precision(default):
            return loss(x, PARAMS, precision=precision)

    assert [f"tf32 = {tf32}" in call[1] for call in calls(jax.grad(function), X)] == [True] * 2


def test_what_the_kernels_cannot_do_falls_back_unless_native_is_demanded():
    huge = jax.ShapeDtypeStruct((2**15, 2**15, 2), np.float32)
    for x, precision, reason in [(X, "BF16_BF16_F32", "BF16_BF16_F32"), (huge, None, "2147483648")]:
        function = functools.partial(loss, params=PARAMS, precision=precision)
        assert "@jaxops_recurrence" not in lowered(function, x)
        with pytest.raises(ValueError, match=f"lstm: .*'native'.*{reason}"):
            lowered(functools.partial(function, implementation="native"), x)


@pytest.mark.parametrize(
    ("dtype", "time", "batch", "hidden", "is_native"),
    [
        (jnp.float32, 5, 1, 64, False),
        (jnp.float32, 6, 1, 64, True),
        (jnp.bfloat16, 64, 128, 1024, True),
        (jnp.bfloat16, 64, 256, 1024, False),
        (jnp.bfloat16, 128, 64, 2048, True),
        (jnp.bfloat16, 64, 4096, 256, True),
        (jnp.bfloat16, 64, 1, 2112, True),
        (jnp.bfloat16, 64, 1, 2120, False),
        (jnp.bfloat16, 6, 1, 2112, False),
        (jnp.float32, 64, 1, 1160, False),
        (jnp.float64, 64, 1, 64, False),
    ],
)
@pytest.mark.usefixtures("x64")
def test_the_default_leaves_few_and_very_large_steps_to_xla(dtype, time, batch, hidden, is_native):
    params = jax.eval_shape(
        lambda: jaxops.init_rnn(jax.random.key(0), "lstm", 2, hidden, dtype=dtype)
    )
    x = jax.ShapeDtypeStruct((batch, time, 2), dtype)
    assert ("@jaxops_recurrence" in lowered(loss, x, params)) == is_native


def test_few_steps_make_no_loop_and_one_step_no_primitive():
    assert "stablehlo.while" not in lowered(jax.grad(loss), X[:, :4], PARAMS)
    assert "jaxops_recurrence" not in str(jax.make_jaxpr(jax.grad(loss))(X[:, :1], PARAMS))
