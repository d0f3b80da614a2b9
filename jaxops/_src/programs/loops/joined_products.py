"""Turns `concatenate([x, h]) @ W` into `x @ W[:n] + h @ W[n:]`, whose first term can be hoisted."""

import dataclasses
import functools
import operator

import jax
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr, without_repeats
from jaxops._src.programs.loops.loop import Loop
from jaxops._src.programs.loops.splitting import Part, split


@functools.lru_cache(maxsize=64)
def with_products_apart(loop: Loop, carries: frozenset[Value]) -> Loop:
    """A copy, changed in the recurrences of `carries`. A readout stays whole."""
    copy = dataclasses.replace(loop, step=without_repeats(loop.step))
    parts = [part for part in split(copy) if not carries.isdisjoint(part.carries)]
    part_of = {equation: part for part in parts for equation in part.equations}
    equations = []
    for equation in copy.step.equations:
        equations += _apart(equation, part_of[equation]) if equation in part_of else [equation]
    step = Graph(copy.step.arguments, equations, copy.step.results).pruned()
    return dataclasses.replace(loop, step=step)


def _before_casts(value: Value) -> tuple[Value, list[np.dtype]]:
    casts = list[np.dtype]()
    while value.producer and value.producer.name == "convert_element_type":
        casts.insert(0, value.aval.dtype)
        value = value.producer.operands[0]
    return value, casts


def _apart(product: Equation, recurrence: Part) -> list[Equation]:
    if product.name != "dot_general":
        return [product]
    contracted, _ = product.params["dimension_numbers"]
    side = 0 if product.operands[0] in recurrence.recurring else 1
    joined, casts = _before_casts(product.operands[side])
    join = joined.producer
    if not join or join.name != "concatenate" or contracted[side] != (join.params["dimension"],):
        return [product]
    dtype = product.results[0].aval.dtype
    wide = accumulation_dtype(dtype)

    def sum_of_products(weights: Array, *parts: Array) -> Array:
        sizes = [part.shape[join.params["dimension"]] for part in parts]
        blocks = lax.split(weights, sizes, contracted[1 - side][0])
        terms = []
        for value, part, block in zip(join.operands, parts, blocks, strict=True):
            part = functools.reduce(lax.convert_element_type, casts, part)
            # A partial sum must not be rounded or overflow. The kernels keep their own wide anyway.
            term = lax.dot_general(
                *((block, part) if side else (part, block)),
                product.params["dimension_numbers"],
                product.params["precision"],
                preferred_element_type=dtype if value in recurrence.recurring else wide,
            )
            terms.append(term.astype(wide))
        return functools.reduce(operator.add, terms).astype(dtype)

    operands = [product.operands[1 - side], *join.operands]
    with product.traced.ctx.manager:
        traced = jax.make_jaxpr(sum_of_products)(*(operand.aval for operand in operands))
    equations = from_jaxpr(traced, arguments=operands).equations
    for equation in equations:
        equation.traced = equation.traced.replace(source_info=product.traced.source_info)
    equations[-1].results = product.results
    product.results[0].producer = equations[-1]
    return equations
