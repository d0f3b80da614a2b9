"""Programs as C++. Only numbers and our own identifiers reach it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxops._src.core.flat import Atom, Flat, Step
from jaxops._src.primitives.recurrence.translation import expressions

_SUMS_AT_ONCE = 4  # as in src/recurrence/cuda/unit_sums.cuh


def _in_rounds(steps: list[Step]) -> Iterator[list[Step]]:
    """Sums that do not wait for each other come together, since each exchange is slow."""
    depths = dict[Step | None, int]()
    for step in steps:
        # A sum's depth is odd, and that of what follows it is even.
        after = max((depths.get(atom.step, 0) + 1) // 2 * 2 for atom in step.operands)
        depths[step] = after + (step.name == "reduce_sum")
    for depth, same in itertools.groupby(sorted(steps, key=depths.__getitem__), depths.get):
        while some := [*itertools.islice(same, _SUMS_AT_ONCE if depth and depth % 2 else 1)]:
            yield some


def _elements(arrays: Mapping[str, int]) -> list[str]:
    return [f"{name}[{i}]" for name, count in arrays.items() for i in range(count)]


def function_source(
    name: str,
    program: Flat,
    inputs: Mapping[str, int],
    outputs: Mapping[str, int],
    *,
    real: np.dtype,
) -> list[str]:
    """`inputs` and `outputs` give the name and size of each array that the function takes."""
    arguments, lines = zip(program.arguments, _elements(inputs), strict=True), list[str]()
    names = {atom: f"bool({own})" if atom.aval.dtype == bool else own for atom, own in arguments}

    def read(atom: Atom) -> str:
        return names.get(atom) or expressions.literal(atom, real)

    for number, steps in enumerate(_in_rounds(program.steps)):
        operands, variable = [read(atom) for step in steps for atom in step.operands], f"v{number}"
        if steps[0].name == "reduce_sum":
            lines.append(f"Real {variable}[] = {{{', '.join(operands)}}}; f.Sum({variable});")
            names |= {step.results[0]: f"{variable}[{i}]" for i, step in enumerate(steps)}
        else:
            expression = expressions.template(steps[0], real).format(*operands)
            lines.append(f"const auto {variable} = {expression};")
            names[steps[0].results[0]] = variable
    places = zip(_elements(outputs), program.results, strict=True)
    lines += [f"{place} = {read(atom)};" for place, atom in places]
    arrays = [*(f"const Real* {own}" for own in inputs), *(f"Real* {own}" for own in outputs)]
    return [
        "template <typename F, typename Real>",
        f"JAXOPS_HOST_DEVICE static void {name}(",
        f"    const F& f, {', '.join(arrays)}) {{",
        *(f"  {line}" for line in lines),
        "}",
    ]


def struct_source(name: str, constants: Mapping[str, int], *functions: Iterable[str]) -> str:
    members = [f"static constexpr int k{own} = {int(value)};" for own, value in constants.items()]
    lines = [f"  {line}" for line in itertools.chain(members, *functions)]
    return "\n".join([f"struct {name} {{", *lines, "};"])
