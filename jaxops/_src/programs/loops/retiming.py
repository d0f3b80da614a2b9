"""Makes a step's message its first state, which is what the kernels multiply.

A step computes `m = M(state, x[t])`, then `m @ W`, and then the rest. M moves to the end of the
step before, where it reads `x[t + 1]`, and `m` is carried as one more state. Nothing crosses the
product, so no value changes. The first step's M runs before the loop.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression
from jaxops._src.primitives.cells.cell import FLAG_DTYPE, Cell, Stream, pieces_of

# These transpose a cotangent of zero to zero, whatever their operands are.
_KEEP_ZERO = {"select_n", "round_to", "add", "sub", "neg", "copy", "stop_gradient"}


class When(enum.Enum):
    NOW = enum.auto()
    NEXT_STEP = enum.auto()


class Feed(NamedTuple):
    """Where an input of the retimed cell comes from."""

    input: int | None  # of the step as it was. None is the flag that there is a next step.
    when: When  # The last step has its own input for the next one's.


class Retimed(NamedTuple):
    cell: Cell
    feeds: tuple[Feed, ...]
    first: tuple[Expression, ...]  # its first state, from the step's states and first inputs
    places: tuple[int, ...]  # of the step's states among the cell's


def retime(step: Cell, message: Expression) -> Retimed:
    """`step` is a cell, but that its first stage's products are those of `message`."""
    ordered = ex.in_order([message])
    head = ex.depending_on(step.states, ordered) - set(step.states)
    # The rest of the step gets what it shares with M as states too, so that a custom VJP in M
    # still sees all of its cotangent at once.
    results = [*step.next, *pieces_of(step.outputs)]
    results += [stage.message for stage in step.later_stages]
    of_calls = [value for value in ex.in_order(results) if value.operation == "result"]
    shareable = {value for value in head if value.dtype == step.real}
    shareable |= {
        result for result in of_calls if result.operands[0] in head and result.dtype == step.real
    }
    rest = ex.in_order(results, shareable)
    read = [*results, *(operand for value in rest for operand in value.operands)]
    first = tuple(dict.fromkeys([message, *filter(shareable.__contains__, read), *step.states]))

    states = ex.symbols("retimed state", len(first), step.real)
    carried = dict(zip(first, states, strict=True))
    following = dict(zip(step.states, ex.substitute(step.next, carried), strict=True))
    outputs = [
        stream._replace(pieces=ex.substitute(stream.pieces, carried)) for stream in step.outputs
    ]
    later_stages = [
        stage._replace(message=ex.substitute([stage.message], carried)[0])
        for stage in step.later_stages
    ]

    inputs = {Feed(i, When.NOW): stream for i, stream in enumerate(step.inputs)}
    ahead = dict[Expression, Expression]()
    for i, stream in enumerate(step.inputs):
        later = ex.symbols(("next input", i), len(stream.pieces), step.real)
        inputs[Feed(i, When.NEXT_STEP)] = stream._replace(pieces=later)
        ahead |= zip(stream.pieces, later, strict=True)
    has_next = ex.symbol("has next step", step.real)
    inputs[Feed(None, When.NEXT_STEP)] = Stream(FLAG_DTYPE, (has_next,), is_by_sequence=True)

    leaves = following | ahead | {parameter: parameter for parameter in step.parameters}
    if not _keeps_zero(ordered, [*step.states, *step.parameters]):
        # The last step's message is for no one, and it or zero times its slope could be NaN. So
        # that step repeats the message that it received, with no derivative.
        is_used = ex.convert(has_next, np.bool_)
        leaves |= {
            old: ex.where(is_used, leaves[old], ex.stop_gradient(carried.get(old, old)))
            for old in (*step.states, *step.parameters)
        }
    moved = dict(zip(first, ex.substitute(first, leaves), strict=True)) | following

    new = tuple(moved[value] for value in first)
    later_messages = [stage.message for stage in later_stages]
    used = set(ex.in_order([*new, *pieces_of(outputs), *later_messages]))
    feeds = [feed for feed, stream in inputs.items() if not used.isdisjoint(stream.pieces)]
    feeds = feeds or [Feed(None, When.NEXT_STEP)]  # An input tells the kernels the time.
    cell = Cell(
        dtype=step.dtype,
        states=states,
        products=step.products,
        parameters=step.parameters,
        inputs=tuple(inputs[feed] for feed in feeds),
        next=new,
        outputs=tuple(outputs),
        later_stages=tuple(later_stages),
    )
    return Retimed(cell, tuple(feeds), first, tuple(map(first.index, step.states)))


def _keeps_zero(ordered: Sequence[Expression], sources: Sequence[Expression]) -> bool:
    moving = ex.depending_on(sources, ordered) - set(sources)
    return all(value.operation in _KEEP_ZERO or value.dtype == np.bool_ for value in moving)
