"""Follows a scan's equations, and says of each value which steps of which elements it composes.

It shows that the operator only ever joins a span of steps with the next one, channel by channel.
What the operator computes is kept as formulas, for `laws`.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr, number_in
from jaxops._src.programs import calls
from jaxops._src.programs.associative import axes, formulas, spans
from jaxops._src.programs.associative.axes import MIXES_CHANNELS, TIME, Channels, Labels
from jaxops._src.programs.associative.formulas import NOT_AFFINE, Call, Formula, Variable
from jaxops._src.programs.associative.spans import Spans
from jaxops._src.programs.placement import is_placed
from jaxops._src.programs.rule import LeftAloneError, refuse_unknown_parameters

_COPIES = frozenset({"copy", "pvary"})
_ALONG_TIME = frozenset({"slice", "pad", "concatenate"})
_KNOWN = formulas.PRIMITIVES | axes.LAYOUTS | _COPIES | _ALONG_TIME | jaxprs.CALLS
# In any version of JAX.
_PARAMETERS = frozenset(
    {
        *("start_indices", "limit_indices", "strides", "padding_config", "dimension"),
        *("permutation", "shape", "broadcast_dimensions", "new_sizes", "dimensions", "axes"),
        *("new_dtype", "weak_type", "sharding", "out_dtype"),
    }
)
_MOST_CALLS = 256  # in a formula, which repeats a value for each of its uses
_NO_SCAN = "its operator does not join each span of steps with the next"

# A model's layers call the same jitted operator.
_BODIES = weakref.WeakKeyDictionary[jaxprs.AnyJaxpr, Graph]()


@dataclasses.dataclass(eq=False)
class Element:
    """One of the arrays that are scanned."""

    value: Value
    labels: Labels


@dataclasses.dataclass(eq=False)
class Composed:
    """A result of the operator. Variable `i` of its formula is `inputs[i]`."""

    formula: Formula
    inputs: Sequence["Origin"]
    is_late: Sequence[bool]
    dtype: np.dtype


@dataclasses.dataclass(eq=False)
class Joined:
    """Each of its positions is from one of `inputs`."""

    inputs: Sequence["Origin"]
    dtype: np.dtype


Origin = Element | Composed | Joined


class _Steps(NamedTuple):
    origin: Origin
    spans: Spans


class _Padded(NamedTuple):
    steps: _Steps
    positions: range  # All others hold zero.
    length: int


@dataclasses.dataclass(eq=False, slots=True)
class _Work:
    """Elementwise work, which is a result of the operator once it is sliced, padded or joined."""

    equation: Equation
    operands: Sequence["_Work | _Steps | complex"]
    calls: int
    steps: _Steps | None = None


class _Array(NamedTuple):
    content: _Steps | _Padded | _Work | complex | None  # None if it is empty
    labels: Labels


# A refusal counts only if it reaches a result: a jitted operator also computes what nothing needs.
_Meaning = _Array | LeftAloneError


class Reading(NamedTuple):
    results: list[tuple[Origin, Labels]]
    channels: Channels
    intermediates: list[Value]


def read_scan(results: Sequence[Value], step_count: int) -> Reading:
    """Each position `t` of the results is shown to compose the steps from 0 to `t`."""
    reader = _Reader(step_count)
    found = []
    for result in results:
        array = reader.read(result)
        if isinstance(array, LeftAloneError):
            raise array
        steps = array.content
        if not isinstance(steps, _Steps) or steps.spans != spans.prefixes(step_count):
            raise LeftAloneError(_NO_SCAN)
        found.append((steps.origin, array.labels))
    intermediates = [value for value in reader.computed if value not in results]
    return Reading(found, reader.channels, intermediates)


class _Reader:
    def __init__(self, step_count: int) -> None:
        self.step_count = step_count
        self.channels = Channels()
        self.meanings = dict[Value, _Meaning]()
        self.computed = list[Value]()

    def read(self, result: Value) -> _Meaning:
        """Goes back as far as the elements, so the rest of the program costs nothing."""
        meanings = self.meanings
        pending = [result]
        while pending:
            value = pending.pop()
            equation = value.producer
            if value in meanings:
                continue
            if equation is None:
                meanings[value] = _constant(value)
            elif equation.name not in _KNOWN:
                meanings[value] = _unknown(equation)
            elif unread := self._unread_operands(equation):
                pending += [value, *unread]
            else:
                operands = [meanings[operand] for operand in equation.operands]
                meanings.update(zip(equation.results, self._apply(equation, operands), strict=True))
                self.computed += [one for one in equation.results if not _is_number(meanings[one])]
        return meanings[result]

    def _unread_operands(self, equation: Equation) -> list[Value]:
        """Only an element is sliced at its full length, so that is where the scan begins."""
        unread = [operand for operand in equation.operands if operand not in self.meanings]
        if unread and equation.name == "slice":
            (value,) = unread
            shape = value.aval.shape
            cut = _changed_axes(equation)
            if len(cut) == 1 and shape[cut[0]] == self.step_count:
                labels = self.channels.new_labels(shape, cut[0])
                steps = _Steps(Element(value, labels), spans.single_steps(self.step_count))
                self.meanings[value] = _Array(steps, labels)
                return []
        return unread

    def _apply(self, equation: Equation, operands: Sequence[_Meaning]) -> Sequence[_Meaning]:
        if equation.traced.effects:
            raise LeftAloneError("its operator has effects", equation)
        if is_placed(equation.traced):
            raise LeftAloneError("its operator is placed by compute_on")
        if equation.name not in _KNOWN:
            return [_unknown(equation)] * len(equation.results)
        if equation.name in jaxprs.CALLS:
            body = _graph_of(jaxprs.body_of(equation.traced))
            return body.interpret(operands, self._apply, _constant)
        if 0 in equation.results[0].aval.shape:
            return [_Array(None, ())]
        arrays = []
        for operand in operands:
            if isinstance(operand, LeftAloneError):
                return [operand]
            arrays.append(operand)
        try:
            return [self._result(equation, arrays)]
        except LeftAloneError as refusal:
            return [refusal]

    def _result(self, equation: Equation, operands: Sequence[_Array]) -> _Array:
        refuse_unknown_parameters(equation, _PARAMETERS)
        if equation.name in _COPIES:
            return operands[0]
        if equation.name == "convert_element_type" and number_in(equation.results[0]) is not None:
            return _Array(number_in(equation.results[0]), operands[0].labels)
        if equation.name in axes.LAYOUTS:
            return _laid_out(equation, operands[0])
        if equation.name == "slice":
            return _sliced(equation, operands[0])
        if equation.name == "pad":
            return _padded(equation, *operands)
        if equation.name == "concatenate":
            return self._concatenated(equation, operands)
        labels = functools.reduce(self.channels.meet, [operand.labels for operand in operands])
        contents = [operand.content for operand in operands]
        if isinstance(contents[0], _Padded):
            return _Array(_interleaved(equation, contents), labels)
        return _Array(_work(equation, contents), labels)

    def _concatenated(self, equation: Equation, operands: Sequence[_Array]) -> _Array:
        axis = equation.params["dimension"]
        labels: Labels = ()
        parts = []
        start = 0
        for value, array in zip(equation.operands, operands, strict=True):
            if array.content is not None:
                steps = _along_time(array, value, axis, equation)
                parts.append((steps, slice(start, start + len(steps.spans.lasts))))
                start += len(steps.spans.lasts)
                labels = self.channels.meet(labels, array.labels)
        if len(parts) == 1:
            return _Array(parts[0][0], labels)
        return _Array(_joined(equation, parts), _with_label(labels, axis, TIME))


def _graph_of(body: jaxprs.AnyJaxpr) -> Graph:
    if body not in _BODIES:
        _BODIES[body] = from_jaxpr(body, lambda _: False).pruned()
    return _BODIES[body]


def _constant(value: Value) -> _Meaning:
    if (number := number_in(value)) is None:
        return LeftAloneError("its operator reads an array that is not among its elements")
    return _Array(number, (None,) * value.aval.ndim)


def _is_number(meaning: _Meaning) -> bool:
    return isinstance(meaning, _Array) and isinstance(meaning.content, int | float | complex)


def _unknown(equation: Equation) -> LeftAloneError:
    is_custom = equation.name in jaxprs.CUSTOM_CALLS and not calls.is_of_jax(equation.traced)
    if is_custom or equation.name == "stop_gradient":
        return LeftAloneError("its operator has derivatives of its own", equation)
    return LeftAloneError(NOT_AFFINE, equation)


def _changed_axes(equation: Equation) -> list[int]:
    pairs = zip(equation.operands[0].aval.shape, equation.results[0].aval.shape, strict=True)
    return [axis for axis, (before, after) in enumerate(pairs) if before != after]


def _with_label(labels: Labels, axis: int, label: int | None) -> Labels:
    return (*labels[:axis], label, *labels[axis + 1 :])


def _laid_out(layout: Equation, array: _Array) -> _Array:
    if (places := axes.places_in_result(layout)) is None:
        raise LeftAloneError(MIXES_CHANNELS, layout)
    labels: list[int | None] = [None] * layout.results[0].aval.ndim
    for axis, place in places.items():
        labels[place] = array.labels[axis]
    return _Array(array.content, tuple(labels))


def _sliced(equation: Equation, array: _Array) -> _Array:
    cut = _changed_axes(equation)
    if not cut:
        return array
    if len(cut) > 1:
        raise LeftAloneError(MIXES_CHANNELS, equation)
    (axis,) = cut
    steps = _along_time(array, equation.operands[0], axis, equation)
    params = equation.params
    stride = params["strides"][axis] if params["strides"] else 1
    kept = steps.spans.sliced(
        slice(params["start_indices"][axis], params["limit_indices"][axis], stride)
    )
    label = TIME if len(kept.lasts) > 1 else None
    return _Array(_Steps(steps.origin, kept), _with_label(array.labels, axis, label))


def _padded(equation: Equation, array: _Array, fill: _Array) -> _Array:
    config = equation.params["padding_config"]
    padded = [axis for axis, amounts in enumerate(config) if any(amounts)]
    if len(padded) != 1 or min(config[padded[0]]) < 0 or fill.content != 0:
        raise LeftAloneError(_NO_SCAN, equation)
    (axis,) = padded
    steps = _along_time(array, equation.operands[0], axis, equation)
    before, after, gap = config[axis]
    length = equation.results[0].aval.shape[axis]
    positions = range(before, length - after, gap + 1)
    return _Array(_Padded(steps, positions, length), _with_label(array.labels, axis, TIME))


def _interleaved(equation: Equation, contents: Sequence[object]) -> _Steps:
    halves = [content for content in contents if isinstance(content, _Padded)]
    count = sum(len(half.positions) for half in halves)
    found = [(half.positions, half.length) for half in halves]
    is_sum = equation.name == ("or" if equation.results[0].aval.dtype == np.bool_ else "add")
    if not is_sum or found != [(range(0, count, 2), count), (range(1, count, 2), count)]:
        raise LeftAloneError(_NO_SCAN, equation)
    evens, odds = halves
    return _joined(equation, [(evens.steps, slice(0, None, 2)), (odds.steps, slice(1, None, 2))])


def _joined(equation: Equation, parts: Sequence[tuple[_Steps, slice]]) -> _Steps:
    whole = spans.merged([(steps.spans, positions) for steps, positions in parts])
    if whole is None:
        raise LeftAloneError(_NO_SCAN)
    origins = [steps.origin for steps, _ in parts]
    return _Steps(Joined(origins, equation.results[0].aval.dtype), whole)


def _work(
    equation: Equation, contents: Sequence[_Steps | _Padded | _Work | complex | None]
) -> _Work:
    operands = [one for one in contents if one is not None and not isinstance(one, _Padded)]
    count = 1 + sum(operand.calls for operand in operands if isinstance(operand, _Work))
    if len(operands) != len(contents) or count > _MOST_CALLS:
        raise LeftAloneError(NOT_AFFINE, equation)
    return _Work(equation, operands, count)


def _along_time(array: _Array, value: Value, axis: int, user: Equation) -> _Steps:
    """What `array` holds, if `axis` has its positions and nothing else."""
    steps = array.content
    if isinstance(steps, _Work):
        steps.steps = steps.steps or _composed(steps)
        steps = steps.steps
    if not isinstance(steps, _Steps):
        raise LeftAloneError(_NO_SCAN, user)
    count = len(steps.spans.lasts)
    if value.aval.shape[axis] != count or (count > 1 and array.labels[axis] != TIME):
        raise LeftAloneError(MIXES_CHANNELS, user)
    return steps


def _composed(work: _Work) -> _Steps:
    places = dict[_Steps, int]()

    def formula_of(content: _Work | _Steps | complex) -> Formula:
        # With three spans left, the first two's result goes straight into the operator again.
        # `read` takes an interleave's odd steps first, so a pad has already shown where that ends.
        if isinstance(content, _Work) and content.steps:
            content = content.steps
        if isinstance(content, _Steps):
            return Variable(places.setdefault(content, len(places)))
        if not isinstance(content, _Work):
            return content
        equation = content.equation
        dtypes = equation.operands[-1].aval.dtype, equation.results[0].aval.dtype
        return Call(equation.name, *dtypes, tuple(map(formula_of, content.operands)))

    formula = formula_of(work)
    sides = {steps.spans for steps in places}
    if len(sides) == 2:
        for early, late in itertools.permutations(sides):
            if whole := early.followed_by(late):
                origins = [steps.origin for steps in places]
                is_late = [steps.spans == late for steps in places]
                dtype = work.equation.results[0].aval.dtype
                return _Steps(Composed(formula, origins, is_late, dtype), whole)
    raise LeftAloneError(NOT_AFFINE if len(sides) < 2 else _NO_SCAN)
