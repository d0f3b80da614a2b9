import itertools

import jax
import numpy as np
import pytest

from tests.cases import normal, pull_back
from tests.tolerance import assert_all_close, assert_close
from tests.transforms.helpers import draw_batch

pytestmark = pytest.mark.takes_turns

SIZE = 3


def subsets(count):
    return [mask for mask in itertools.product([False, True], repeat=count) if any(mask)]


def example(batch, mask, position):
    return [array[position if mapped else 0] for array, mapped in zip(batch, mask, strict=True)]


def mapped_last(batch, mask):
    """The arguments and in_axes of a vmap over the last axis of those in `mask`."""
    pairs = zip(batch, mask, strict=True)
    arguments = [np.moveaxis(array, 0, -1) if mapped else array[0] for array, mapped in pairs]
    return arguments, [-1 if mapped else None for mapped in mask]


def test_every_subset_of_arguments(case, implementation, rng):
    op, batch = case.op(implementation), draw_batch(case, rng, SIZE)
    masks = subsets(len(batch))
    calls = [mapped_last(batch, mask) for mask in masks]

    @jax.jit
    def run(all_arguments):
        return [
            jax.vmap(op, axes)(*args) for args, (_, axes) in zip(all_arguments, calls, strict=True)
        ]

    for mask, out in zip(masks, run([arguments for arguments, _ in calls]), strict=True):
        assert_close(out, [case.oracle(*example(batch, mask, i)) for i in range(SIZE)])


def _masks_for_gradients(case):
    """Shared floats and own ids, the reverse, the first float alone shared, and all mapped."""
    floats, integers = len(case.float_shapes), len(case.integers)
    masks = [
        (False,) * floats + (True,) * integers,
        (True,) * floats + (False,) * integers,
        (False,) + (True,) * (floats - 1) + (False,) * (integers - 1) + (floats == 1,),
        (True,) * (floats + integers),
    ]
    return list(dict.fromkeys(masks))


def test_gradient_of_vmap_and_vmap_of_gradient(case, implementation, rng):
    op, batch, count = case.op(implementation), draw_batch(case, rng, SIZE), len(case.float_shapes)
    cotangents = normal(rng, (SIZE, *case.oracle(*(array[0] for array in batch)).shape))
    for mask in _masks_for_gradients(case):
        arguments, axes = mapped_last(batch, mask)

        @jax.jit
        def run(*args, axes=axes):
            def one(*args):  # The cotangent is shared here, as that of a sum would be.
                return pull_back(op, args[:count], args[count:], cotangents[0])[1]

            summed = pull_back(jax.vmap(op, axes), args[:count], args[count:], cotangents)[1]
            return summed, jax.vmap(one, axes)(*args)

        def expected(position, cotangent, mask=mask):
            args = example(batch, mask, position)
            return case.oracle_gradient(args[:count], args[count:], cotangent)

        summed, separate = run(*arguments)
        parts = zip(*(expected(i, cotangents[i]) for i in range(SIZE)), strict=True)
        for gradient, part, mapped in zip(summed, parts, mask, strict=False):
            assert_close(gradient, np.stack(part, -1) if mapped else sum(part))
        assert_all_close(
            separate, list(zip(*(expected(i, cotangents[0]) for i in range(SIZE)), strict=True))
        )


def test_nested_vmap_in_both_orders(case, implementation, rng):
    op, count = case.op(implementation), len(case.float_shapes)
    floats, integers = draw_batch(case, rng, 2)[:count], draw_batch(case, rng, SIZE)[count:]
    over_floats = [0] * count + [None] * len(integers)
    over_integers = [None] * count + [0] * len(integers)
    pairs = [
        [([x[i] for x in floats], [x[j] for x in integers]) for j in range(SIZE)] for i in range(2)
    ]
    expected = np.array([[case.oracle(*f, *i) for f, i in row] for row in pairs])
    cotangent = normal(rng, expected.shape)
    gradients = [
        [case.oracle_gradient(f, i, cotangent[a, b]) for b, (f, i) in enumerate(row)]
        for a, row in enumerate(pairs)
    ]
    totals = [[sum(g[which] for g in row) for row in gradients] for which in range(count)]

    nestings = [
        jax.vmap(jax.vmap(op, over_integers), over_floats),
        jax.vmap(jax.vmap(op, over_floats), over_integers, out_axes=1),
    ]
    run = jax.jit(lambda f, i: [pull_back(nesting, f, i, cotangent) for nesting in nestings])
    for out, actual in run(floats, integers):
        assert_close(out, expected)
        assert_all_close(actual, totals)


def test_batches_of_none_and_one(case, implementation, rng):
    op, batch = jax.vmap(case.op(implementation)), draw_batch(case, rng, 1)
    expected = case.oracle(*(array[0] for array in batch))[None]
    none, one = jax.jit(lambda *args: (op(*(a[:0] for a in args)), op(*args)))(*batch)
    assert_close(one, expected)
    assert_close(none, expected[:0])
