"""Takes out of a cell all that follows from its closure alone, to be computed once."""

from collections.abc import Sequence

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.flat import Atom, Flat


def hoisted(cell: Flat, closure: Sequence[Atom]) -> tuple[Flat, Flat]:
    """One part gives the parameters from `closure`. The other takes them before its own arguments.

    What follows from plain numbers stays inside, where the compiler folds it.
    """
    own = [atom for atom in cell.arguments if atom not in closure]
    varying, outside = set(own), set(closure)

    def is_outside(atom: Atom) -> bool:
        return atom in outside or (atom.value is not None and atom.aval.size != 1)

    for step in cell.steps:
        # A custom VJP need not be linear, so it must see each step's cotangent.
        stays = step.equation.effects or step.name == "custom_vjp_call"
        if stays or not varying.isdisjoint(step.operands):
            varying.update(step.results)
        elif step.name == "iota" or any(map(is_outside, step.operands)):
            outside.update(step.results)
    inner = [step for step in cell.steps if outside.isdisjoint(step.results)]
    inner = jaxprs.between(inner, own, cell.results).steps
    used = [*(atom for step in inner for atom in step.operands), *cell.results]
    parameters = [*dict.fromkeys(filter(is_outside, used))]
    outer = [step for step in cell.steps if varying.isdisjoint(step.results) and step.results]
    return jaxprs.between(outer, closure, parameters), Flat(parameters + own, inner, cell.results)
