"""Splits a loop into its smallest recurrences.

Draw an edge from each carry's next value to the carry. The strongly connected components of the
step are then its recurrences, and all that lies between them can run for all steps at once.
"""

import dataclasses
import functools
import operator

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Value
from jaxops._src.programs.loops.loop import Loop
from jaxops._src.programs.rule import LeftAloneError

# Reading a part takes a pass over the step. A loop with more is one over a model's parameters.
_MOST_CARRIES = 128
_FEW_WEIGHTS = 256


@dataclasses.dataclass(frozen=True)
class Part:
    """Some carries, and the equations that lead from them to their next values."""

    loop: Loop
    carries: tuple[Value, ...]

    @functools.cached_property
    def next(self) -> list[Value]:
        following = dict(zip(self.loop.carries, self.loop.next, strict=True))
        return [following[carry] for carry in self.carries]

    @functools.cached_property
    def equations(self) -> list[Equation]:
        needed = self.loop.step.between([], self.next)
        reached = needed.reached_from(self.carries)
        return [equation for equation in needed.equations if equation.results[0] in reached]

    @functools.cached_property
    def recurring(self) -> set[Value]:
        """Its carries, and its equations' results."""
        results = [result for equation in self.equations for result in equation.results]
        return {*self.carries, *results}

    @functools.cached_property
    def varying(self) -> set[Value]:
        """All else that differs from step to step."""
        return self.loop.per_step - self.recurring

    @functools.cached_property
    def operands(self) -> list[Value]:
        """What it reads from the rest of the step, constants included."""
        read = [value for equation in self.equations for value in equation.operands]
        return [value for value in dict.fromkeys(read + self.next) if value not in self.recurring]

    @functools.cached_property
    def emitted(self) -> list[Value]:
        """Its values that the rest of the step reads."""
        loop = self.loop
        inside = set(self.equations)
        others = [equation for equation in loop.step.equations if equation not in inside]
        read = [value for equation in others for value in equation.operands]
        pairs = zip(loop.carries, loop.next, strict=True)
        read += [following for carry, following in pairs if carry not in self.carries]
        return [value for value in dict.fromkeys(read + loop.outputs) if value in self.recurring]

    @property
    def has_product(self) -> bool:
        return any(equation.name == "dot_general" for equation in self.equations)

    @property
    def carries_floats(self) -> bool:
        return any(is_inexact(carry.aval.dtype) for carry in self.carries)

    def place_of(self, carry: Value) -> int:
        """Among the carries of the user's scan."""
        return self.loop.carry_places[self.loop.carries.index(carry)]

    def joined(self, other: "Part") -> "Part":
        """The two must be neighbours in an order in which the parts can run."""
        carries = {*self.carries, *other.carries}
        return Part(self.loop, tuple(carry for carry in self.loop.carries if carry in carries))


def split(loop: Loop) -> list[Part]:
    """In an order in which they can run."""
    if len(loop.carries) > _MOST_CARRIES:
        raise LeftAloneError(f"it has more than {_MOST_CARRIES} carries")
    members = dict[int, list[Value]]()
    for carry, ancestors in zip(loop.carries, _ancestors(loop), strict=True):
        members.setdefault(ancestors, []).append(carry)
    # A part has all the ancestors of a part that it reads, and its own carries besides.
    return [Part(loop, tuple(members[key])) for key in sorted(members, key=int.bit_count)]


def large_products(loop: Loop) -> set[Equation]:
    """Those with many fixed weights that lie in no part. They run best for all steps at once."""
    products = {
        equation
        for equation in loop.step.equations
        if equation.name in ("dot_general", "conv_general_dilated")
        and not loop.per_step.isdisjoint(equation.operands)
        and any(
            one not in loop.per_step and one.aval.size > _FEW_WEIGHTS for one in equation.operands
        )
    }
    return products and products.difference(*(part.equations for part in split(loop)))


def _ancestors(loop: Loop) -> list[int]:
    """For each carry, a bit for itself and for each one that reaches it in any number of steps."""
    bits = {carry: 1 << i for i, carry in enumerate(loop.carries)}

    def union(equation: Equation, operands: list[int]) -> list[int]:
        return [functools.reduce(operator.or_, operands, 0)] * len(equation.results)

    given = [bits.get(argument, 0) for argument in loop.step.arguments]
    in_one_step = loop.step.interpret(given, union, lambda _: 0)
    ancestors = list(map(operator.or_, bits.values(), in_one_step))
    for i, bit in enumerate(bits.values()):  # Warshall's transitive closure
        ancestors = [found | ancestors[i] if found & bit else found for found in ancestors]
    return ancestors
