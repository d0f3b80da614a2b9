"""Expressions as C++ functions. Only numbers and our own identifiers reach the text."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen import table
from jaxops._src.codegen.expression import Expression

_SUMS_AT_ONCE = 4  # as in src/recurrence/cuda/unit_sums.cuh

NamedArrays = Mapping[str, Sequence[Expression]]


def _statements(ordered: list[Expression]) -> Iterator[list[Expression]]:
    """One expression each, or several sums that do not wait for each other: an exchange is slow."""
    depths = dict[Expression, int]()
    for expression in ordered:
        # A sum's depth is odd, and that of what follows it is the next even number.
        ready = max((depths.get(operand, 0) + 1) // 2 * 2 for operand in expression.operands)
        depths[expression] = ready + (expression.operation == "row_sum")
    by_depth = sorted(ordered, key=depths.__getitem__)
    for depth, same in itertools.groupby(by_depth, depths.__getitem__):
        while some := list(itertools.islice(same, _SUMS_AT_ONCE if depth % 2 else 1)):
            yield some


def _elements(arrays: NamedArrays) -> Iterator[tuple[str, Expression]]:
    for name, expressions in arrays.items():
        yield from ((f"{name}[{i}]", expression) for i, expression in enumerate(expressions))


def function_source(name: str, inputs: NamedArrays, outputs: NamedArrays) -> list[str]:
    """The lines of a function that takes an array of `Real` for each input and output."""
    texts = {
        expression: f"bool({element})" if expression.dtype == bool else element
        for element, expression in _elements(inputs)
    }

    def read(expression: Expression) -> str:
        return texts.get(expression) or table.literal(expression)

    needed = ex.in_order(itertools.chain(*outputs.values()), texts)
    computed = [expression for expression in needed if expression.operation != "number"]
    lines = []
    for index, statement in enumerate(_statements(computed)):
        variable = f"v{index}"
        operands = [read(operand) for expression in statement for operand in expression.operands]
        if statement[0].operation == "row_sum":
            lines.append(f"Real {variable}[] = {{{', '.join(operands)}}}; f.Sum({variable});")
            texts |= {expression: f"{variable}[{i}]" for i, expression in enumerate(statement)}
        else:
            lines.append(f"const auto {variable} = {table.template(*statement).format(*operands)};")
            texts[statement[0]] = variable
    lines += [f"{element} = {read(expression)};" for element, expression in _elements(outputs)]
    arrays = [f"const Real* {array}" for array in inputs] + [f"Real* {array}" for array in outputs]
    return [
        "template <typename F, typename Real>",
        f"JAXOPS_HOST_DEVICE static void {name}(",
        f"    const F& f, {', '.join(arrays)}) {{",
        *(f"  {line}" for line in lines),
        "}",
    ]


def struct_source(name: str, constants: Mapping[str, int], *members: Iterable[str]) -> str:
    """Each of `members` is some lines."""
    declared = [f"static constexpr int k{key} = {int(value)};" for key, value in constants.items()]
    lines = [f"  {line}" for line in itertools.chain(declared, *members)]
    return "\n".join([f"struct {name} {{", *lines, "};"])
