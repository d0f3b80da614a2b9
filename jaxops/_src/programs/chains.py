"""Finds what a scatter-add sums: looked-up rows, times weights, under a mask."""

from typing import NamedTuple

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.dtypes import NATIVE_DTYPES
from jaxops._src.core.flat import Atom, Step
from jaxops._src.programs.accesses import Access, access_of
from jaxops._src.programs.sites import LeftAloneError


class Chain(NamedTuple):
    gather: Step
    access: Access
    weights: tuple[Atom, ...] = ()  # these broadcast to the values
    masks: tuple[tuple[Atom, bool], ...] = ()  # each with the value that keeps an entry


def heads_of(weights: tuple[Atom, ...], access: Access) -> int:
    """The width's axes, up to the last along which a weight varies."""
    values, varying = access.values, set().union(*map(jaxprs.varying_axes, weights))
    count = max((i + 1 for i, axis in enumerate(values.width) if axis in varying), default=0)
    return values.size(values.width[:count])


def chain_of(atom: Atom, target: Access) -> Chain | None:
    step, values = atom.step, target.values
    if step is None or atom.aval.shape != values.shape or atom.aval.dtype not in NATIVE_DTYPES:
        return None
    if step.name == "gather":
        try:
            source = access_of(step)
        except LeftAloneError:
            return None
        is_static = isinstance(step.operands[0].aval.size, int)
        return Chain(step, source) if source.values == values and is_static else None
    if step.name == "convert_element_type":
        old = step.operands[0].aval.dtype
        is_exact = old.kind != "i" and (
            old == atom.aval.dtype or old.itemsize < atom.aval.dtype.itemsize
        )
        return chain_of(step.operands[0], target) if is_exact else None
    if step.name == "mul" and len({own.aval.dtype for own in (*step.operands, atom)}) == 1:
        # The smaller one is the weight. After a mask, one that is not finite would meet the zeros.
        pairs = [step.operands, step.operands[::-1]]
        for rows, weight in sorted(pairs, key=lambda pair: heads_of((pair[1],), target)):
            by_column = jaxprs.varying_axes(weight).isdisjoint(values.rows)
            if (
                not (by_column and heads_of((weight,), target) > 1)
                and (chain := chain_of(rows, target))
                and not chain.masks
            ):
                return chain._replace(weights=(*chain.weights, weight))
    if step.name == "select_n" and len(step.operands) == 3 and step.operands[0].aval.dtype == bool:
        mask, *cases = step.operands
        for keeps in (False, True):
            is_by_entry = jaxprs.varying_axes(mask) <= {*values.examples, *values.rows}
            if is_by_entry and jaxprs.number_of(cases[not keeps]) == 0:
                chain = chain_of(cases[keeps], target)
                return chain and chain._replace(masks=(*chain.masks, (mask, keeps)))
    return None
