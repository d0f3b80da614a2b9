"""Reads and updates at the user's indices. Every index is clamped before it reaches memory."""

import itertools
from collections.abc import Sequence

from jax import lax

from jaxops._src.core.graph import Equation
from jaxops._src.primitives.loop.reading.axis_labels import SCATTERS, Windows, windows_of
from jaxops._src.primitives.loop.refusal import NoKernelError
from jaxops._src.primitives.loop.writing import elementwise, indices, numbers
from jaxops._src.primitives.loop.writing.arrays import Array, hold, hold_if_costlier
from jaxops._src.primitives.loop.writing.context import Context, Writer
from jaxops._src.primitives.loop.writing.indices import Index, Position
from jaxops._src.primitives.loop.writing.scalars import MOST_STATEMENTS, Code, Scalar, TooLargeError

_Mode = lax.GatherScatterMode


def _table(context: Context, array: Array) -> Array:
    return hold_if_costlier(context.code, array, 1)


def _starts(code: Code, given: Sequence[Array], whole: Array, part: Sequence[int]) -> list[Index]:
    triples = zip(given, whole.shape, part, strict=True)
    return [indices.user_index(code, start.at(()), size - inner) for start, size, inner in triples]


def _dynamic_slice(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    array = _table(context, operands[0])
    shape = context.examples.shape_of(equation.results[0])
    starts = _starts(context.code, operands[1:], array, shape)

    def element(position: Position) -> Scalar:
        return array.at(tuple(index + start for index, start in zip(position, starts, strict=True)))

    return context.result(equation, element, [array, *operands[1:]], work=2)


def _within(
    code: Code, position: Position, starts: Sequence[Index], whole: Array, part: Sequence[int]
) -> tuple[Scalar, Position]:
    """Whether a position lies in the window at `starts`, and the nearest position in that."""
    is_inside = []
    inner = []
    for index, start, size, inner_size in zip(position, starts, whole.shape, part, strict=True):
        if inner_size < size:
            is_inside.append(indices.is_within(code, index + start * -1, inner_size))
            index = indices.clamped(index + start * -1, inner_size)
        inner.append(index)
    return code.all_of(is_inside), tuple(inner)


def _dynamic_update(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    array, update = operands[0], _table(context, operands[1])
    starts = _starts(code, operands[2:], array, update.shape)

    def element(position: Position) -> Scalar:
        is_inside, inner = _within(code, position, starts, array, update.shape)
        return code.select(is_inside, update.at(inner), array.at(position))

    return context.result(equation, element, [array, update, *operands[2:]], work=3)


def _window(
    code: Code, axes: Windows, ids: Array, place: Position, table: Array, sizes: Sequence[int]
) -> tuple[list[Index], Scalar]:
    """Where the window of the index at `place` starts, and whether it needed no clamp."""
    starts: list[Index] = [0] * len(sizes)
    is_valid = []
    for element, axis in enumerate(axes.indexed):
        scalar, most = ids.at((*place, element)), table.shape[axis] - sizes[axis]
        starts[axis] = indices.user_index(code, scalar, most)
        is_valid.append(indices.is_user_index(code, scalar, most))
    for axis, of_indices in axes.batch.items():
        starts[axis] = place[of_indices]
    return starts, code.all_of(is_valid)


def _sizes(axes: Windows, table: Array, windows_shape: Sequence[int]) -> list[int]:
    """Of a window, along each of the table's axes."""
    sizes = {axis: windows_shape[in_windows] for in_windows, axis in axes.offsets.items()}
    return [sizes.get(axis, 1) for axis in range(len(table.shape))]


def _mode(equation: Equation) -> lax.GatherScatterMode:
    mode = equation.params["mode"]
    if mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        raise NoKernelError(f"its {equation.name} has the mode {mode.name.lower()}", equation)
    return mode


def _gather(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    table, ids = _table(context, operands[0]), operands[1]
    axes = windows_of(equation)
    sizes = _sizes(axes, table, context.examples.shape_of(equation.results[0]))
    fill = None
    if _mode(equation) is _Mode.FILL_OR_DROP:
        dtype = equation.results[0].aval.dtype
        if numbers.is_key(dtype):
            raise NoKernelError("it fills a gather of random keys", equation)
        fill = numbers.literal(code, equation.params["fill_value"], dtype)

    def element(position: Position) -> Scalar:
        place = tuple(position[axis] for axis in axes.positions)
        source, is_valid = _window(code, axes, ids, place, table, sizes)
        for in_windows, axis in axes.offsets.items():
            source[axis] += position[in_windows]
        scalar = table.at(tuple(source))
        return code.select(is_valid, scalar, fill or scalar)

    return context.result(equation, element, [table, ids], work=4)


def _scatter(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    """Each element of the table looks through all updates, in their order."""
    code = context.code
    table, ids, updates = operands[0], _table(context, operands[1]), _table(context, operands[2])
    result = equation.results[0]
    name = equation.name.removeprefix("scatter-")
    if name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise NoKernelError("its scatter applies a function", equation)
    combine = None if name == "scatter" else elementwise.binary(code, name, result.aval.dtype)
    clips = _mode(equation) is _Mode.CLIP
    axes = windows_of(equation)
    sizes = _sizes(axes, table, updates.shape)
    of_table = {of_indices: axis for axis, of_indices in axes.batch.items()}
    if ids.size > MOST_STATEMENTS:
        raise TooLargeError

    def element(position: Position) -> Scalar:
        choices: list[Sequence[Index]] = [
            [position[of_table[axis]]] if axis in of_table else range(size)
            for axis, size in enumerate(ids.shape[:-1])
        ]
        # Along a batch axis the window is at this position already.
        unbatched = tuple(0 if axis in axes.batch else i for axis, i in enumerate(position))
        scalar = table.at(position)
        for place in itertools.product(*choices):
            starts, is_valid = _window(code, axes, ids, place, table, sizes)
            starts = [0 if axis in axes.batch else start for axis, start in enumerate(starts)]
            is_inside, inner = _within(code, unbatched, starts, table, sizes)
            source = dict(zip(axes.positions, place, strict=True))
            source |= {in_windows: inner[axis] for in_windows, axis in axes.offsets.items()}
            update = updates.at(tuple(source[axis] for axis in range(len(source))))
            is_hit = is_inside if clips else code.all_of([is_inside, is_valid])
            scalar = code.select(is_hit, combine(scalar, update) if combine else update, scalar)
        return context.rounded(scalar, result) if combine else scalar

    array = context.result(equation, element, [table, ids, updates], work=3 * ids.size)
    return array if ids.size <= len(axes.indexed) else hold(code, array)


WRITERS: dict[str, Writer] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    **dict.fromkeys(SCATTERS, _scatter),
}
