"""Transformations that the tests of every engine use."""

import itertools

import jax
import numpy as np

import jaxops


def draw_batch(case, rng, size=3):
    """Each argument with a new first axis."""
    examples = [list(itertools.chain(*case.draw(rng))) for _ in range(size)]
    return [np.stack(argument) for argument in zip(*examples, strict=True)]


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def round_trip(function, *arguments, vjp_order=0, **options):
    export = jax.export.export(jax.jit(function), disabled_checks=jaxops.export_checks(), **options)
    exported = export(*arguments)
    return jax.export.deserialize(exported.serialize(vjp_order=vjp_order)).call
