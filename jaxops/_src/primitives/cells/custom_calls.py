"""Translates `custom_jvp` and `custom_vjp` calls, with their rules."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
from jax import Array

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import (
    CustomFunction,
    CustomRule,
    Expression,
    UntranslatableError,
)
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import has_x64, is_inexact
from jaxops._src.core.graph import Equation, Graph, Value, bind, from_jaxpr
from jaxops._src.primitives.cells.layout import where_varying
from jaxops._src.primitives.cells.translation import Pieces, Translator, check_labels, repeated

Item = TypeVar("Item")
# The sets of operands in which an operation is linear.
_LINEAR_IN = {
    **{name: [{0}] for name in ("neg", "copy", "div", "round_to", "row_sum")},
    **{name: [{0, 1}] for name in ("add", "add_any", "sub")},
    "mul": [{0}, {1}],
    "select_n": [{1, 2}],
}


def _floats(items: Iterable[Item], values: Sequence[Value]) -> list[Item]:
    """Those that stand for the floats among `values`."""
    return [item for item, value in zip(items, values, strict=True) if is_inexact(value.aval.dtype)]


@functools.lru_cache(maxsize=1024)
def traced_rule(call: Equation) -> Graph:
    """Takes the operands, and then the floats' tangents or for a VJP the results' cotangents.

    Gives the results as the rule has them, and then the derivatives.
    """

    def apply(operands: list[Array], linear: list[Array]) -> tuple[list[Array], Sequence[Array]]:
        def of_floats(*floats: Array) -> tuple[list[Array], list[Array]]:
            moving = iter(floats)
            given = [next(moving) if is_inexact(array.dtype) else array for array in operands]
            results = bind(call, given)
            return _floats(results, call.results), results

        floats = _floats(operands, call.operands)
        if call.name == "custom_vjp_call":
            _, pull_back, results = jax.vjp(of_floats, *floats, has_aux=True)
            return results, pull_back(linear)
        _, tangents, results = jax.jvp(of_floats, floats, linear, has_aux=True)
        return results, tangents

    moving = call.results if call.name == "custom_vjp_call" else call.operands
    operands = [value.aval for value in call.operands]
    linear = [value.aval for value in _floats(moving, moving)]
    try:
        with call.traced.ctx.manager:
            return from_jaxpr(jax.make_jaxpr(apply)(operands, linear)).pruned()
    except Exception as error:  # It is the user's code, which the program itself may never run.
        raise UntranslatableError(f"a custom rule that cannot be traced ({error!r:.80})") from error


def _joined(arrays: Iterable[Pieces]) -> tuple[Expression, ...]:
    return tuple(expression for array in arrays for expression in array.expressions)


def _stand_ins(name: str, arrays: Sequence[Pieces]) -> list[Pieces]:
    """The same arrays, with a new symbol for each piece."""
    return [
        Pieces(labels, ex.symbols((name, i), len(expressions), expressions[0].dtype))
        for i, (labels, expressions) in enumerate(arrays)
    ]


class RuleTranslator(Translator):
    """A translator that keeps custom rules, at every order."""

    def apply(self, equation: Equation, operands: list[Pieces]) -> Sequence[Pieces]:
        if equation.name not in jaxprs.CUSTOM_CALLS:
            return super().apply(equation, operands)
        operands = [*map(self._whole, operands, equation.operands)]
        arguments = _stand_ins("argument", operands)
        body = from_jaxpr(jaxprs.body_of(equation.traced)).pruned()
        results = [*map(self._whole, self.run(body, arguments), equation.results)]
        is_x64 = has_x64()

        @functools.cache
        def rule() -> CustomRule:
            with jax.enable_x64(is_x64):  # The first use may lie outside the caller's setting.
                return self._rule(equation, arguments, results)

        is_vjp = equation.name == "custom_vjp_call"
        function = CustomFunction(is_vjp, _joined(arguments), _joined(results), rule)
        called = iter(ex.call(function, _joined(operands)))
        return [Pieces(labels, tuple(next(called) for _ in pieces)) for labels, pieces in results]

    def _whole(self, array: Pieces, value: Value) -> Pieces:
        """If it has a state's rank, with a label for every axis that it is broadcast along.

        A rule's tangent may vary along axes where the value, such as zeros, does not.
        """
        shape = value.aval.shape
        if len(shape) != len(self.layout.state_labels):
            return array
        labels = where_varying(self.layout.state_labels, shape)
        agrees = all(old in (None, new) for old, new in zip(array.labels, labels, strict=True))
        if not agrees or not all(map(self.layout.fits, shape, labels)):
            return array
        return Pieces(labels, repeated(array, self.layout.pieces(shape, labels)))

    def _rule(self, call: Equation, arguments: list[Pieces], results: list[Pieces]) -> CustomRule:
        graph = traced_rule(call)
        sources, targets = _floats(arguments, call.operands), _floats(results, call.results)
        if call.name == "custom_vjp_call":
            sources, targets = targets, sources
            self._check_cotangents(call, graph, results, arguments)
        linear = _stand_ins("linear", sources)
        found = self.run(graph, [*arguments, *linear])
        fitted = [*map(_fitted, found, [*results, *targets])]
        count = len(results)
        rule = CustomRule(_joined(fitted[:count]), _joined(linear), _joined(fitted[count:]))
        if call.name == "custom_jvp_call" and not _is_linear(rule):
            raise UntranslatableError("a custom_jvp that is not linear in its tangents")
        return rule

    def _check_cotangents(
        self, call: Equation, rule: Graph, results: list[Pieces], arguments: list[Pieces]
    ) -> None:
        """A unit has only one term of a broadcast value's cotangent, and a VJP may be nonlinear."""
        computed = rule.reached_from(rule.arguments)
        cotangents = rule.results[len(results) :]
        pairs = zip(_floats(arguments, call.operands), cotangents, strict=True)
        moving = [(array, value) for array, value in pairs if value in computed]
        moving += _floats(zip(results, call.results, strict=True), call.results)
        state_shape = (*self.layout.sequence_shape, self.layout.hidden)
        axes = sum(size != 1 for size in state_shape)
        for array, value in moving:
            is_labelled = all(map(self.layout.fits, value.aval.shape, array.labels))
            if not is_labelled or len(set(array.labels) - {None}) < axes:
                raise UntranslatableError(f"a custom_vjp on shape {value.aval.shape}")


def _is_linear(rule: CustomRule) -> bool:
    """Whether JAX can transpose it. If not, it still has a meaning in forward mode."""
    ordered = ex.in_order([*rule.results, *rule.derivatives])
    tangents = ex.depending_on(rule.linear, ordered)
    for expression in tangents - set(rule.linear):
        places = {i for i, operand in enumerate(expression.operands) if operand in tangents}
        allowed = _LINEAR_IN.get(expression.operation, [])
        if expression.dtype.kind != "f" or not any(places <= choice for choice in allowed):
            return False
    return tangents.isdisjoint(rule.results)


def _fitted(array: Pieces, like: Pieces) -> Pieces:
    """A rule's result, which must lie as the function's own does."""
    check_labels(array, like.labels, "a custom rule that mixes units")
    return Pieces(like.labels, repeated(array, len(like.expressions)))
