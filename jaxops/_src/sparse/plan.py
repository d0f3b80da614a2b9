"""Decides, before a backward pass runs, which of its values are held as terms and which are arrays.

A pass along the equations finds what can be held. A pass against them finds how each value is read.
If that rules out holding a result of a `scan` or `cond`, both are repeated without it. So the
backward pass itself is run once, and nothing in it is tried or done again.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr, number_in
from jaxops._src.sparse import writes
from jaxops._src.sparse.held import TableShape, matrix_shape

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "transpose")
_MOVES = ("reshard", "sharding_constraint", "psum_invariant")
_ENTERED = jaxprs.CALLS | {"scan", "cond"}
# `t = t + t` doubles the terms. They may outnumber the values that are held by this factor.
_MOST_TERMS_PER_VALUE = 4


class Kind(enum.Enum):
    """How an equation makes a held result."""

    SUM = enum.auto()  # of any number of summands: zeros have none, and a reshape has one
    WRITE = enum.auto()  # see writes.py
    CAST = enum.auto()
    SCALE = enum.auto()
    MOVE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: Kind
    table: TableShape
    summands: tuple[int, ...]  # the places of the operands that are read as parts, not as arrays


@dataclasses.dataclass(frozen=True)
class _Contents:
    """What a value would consist of, if it were held."""

    table: TableShape
    terms: int = 0
    has_dense: bool = False
    carries: tuple[Value, ...] = ()  # in a loop's body, the sums from other steps that it includes

    @property
    def has_only_terms(self) -> bool:
        return not self.has_dense and not self.carries


def graph_of(jaxpr: jaxprs.AnyJaxpr) -> Graph:
    """With its calls kept as equations, so that those without a table's gradient stay whole."""
    return from_jaxpr(jaxpr, lambda _: False)


class Plan:
    """For a graph whose first results are the gradients of `tables`.

    Attributes:
        held: The values that are read as parts, with their tables' shapes.
        computed: The values that are read as arrays. A value may be both.
        rules: For the equations without bodies whose result can be held.
        bodies: Of the calls, scans and conds. They are entered if one of their results is held.
    """

    def __init__(self, graph: Graph, tables: Sequence[ShapedArray]) -> None:
        self._shapes = {table.shape for table in tables}
        self._writes_in_body: dict[jaxprs.AnyJaxpr, bool] = {}
        self._ruled_out: set[Value] = set()  # results of scans and conds
        self.bodies: dict[Equation, list[Graph]] = {}
        while True:
            ruled_out_before = len(self._ruled_out)
            self._contents: dict[Value, _Contents] = {}
            self.rules: dict[Equation, Rule] = {}
            self._find_contents(graph)

            self.held: dict[Value, TableShape] = {}
            self.computed = set(graph.results[len(tables) :])
            for result, table in zip(graph.results, tables, strict=False):
                self._read_as_parts(result, table.shape)
            self._find_reads(graph)
            if len(self._ruled_out) == ruled_out_before:
                break

    def holds_a_result(self, equation: Equation) -> bool:
        return any(result in self.held for result in equation.results)

    # Along the equations: what can be held.

    def _find_contents(self, graph: Graph) -> None:
        for equation in graph.equations:
            takes_held = any(operand in self._contents for operand in equation.operands)
            if equation.name == "optimization_barrier":
                self._copy_contents(equation.operands, equation.results)
            elif equation.name not in _ENTERED:
                self._find_contents_by_rule(equation)
            elif equation.name in jaxprs.CALLS:
                if takes_held or self._writes_a_table(equation.traced):
                    self._find_contents_of_call(equation)
            elif self._writes_a_table(equation.traced):
                if equation.name == "scan":
                    self._find_contents_of_scan(equation)
                elif not equation.params.get("branches_platforms"):
                    self._find_contents_of_cond(equation)

    def _writes_a_table(self, equation: JaxprEqn) -> bool:
        if jaxprs.kind_of(equation) not in _ENTERED:
            return writes.written_shape(equation) in self._shapes
        bodies = jaxprs.bodies_of(equation)
        for body in bodies:
            if body not in self._writes_in_body:
                inner = jaxprs.without_constants(body).eqns
                self._writes_in_body[body] = any(map(self._writes_a_table, inner))
        return any(self._writes_in_body[body] for body in bodies)

    def _graphs_of(self, equation: Equation) -> list[Graph]:
        if equation not in self.bodies:
            self.bodies[equation] = [graph_of(body) for body in jaxprs.bodies_of(equation.traced)]
        return self.bodies[equation]

    def _copy_contents(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source in self._contents:
                self._contents[target] = self._contents[source]

    def _contents_as(self, value: Value, table: TableShape) -> _Contents:
        contents = self._contents.get(value)
        if contents is None or contents.table != table:
            return _Contents(table, has_dense=True)
        return contents

    def _may_be_held(self, result: Value) -> bool:
        """For a result of a scan or cond."""
        is_like_table = _is_real(result) and _table_of(result) in self._shapes
        return is_like_table and result not in self._ruled_out

    def _find_contents_by_rule(self, equation: Equation) -> None:
        rule = self._rule_for(equation)
        if rule is None:
            return
        summands = [self._contents_as(equation.operands[i], rule.table) for i in rule.summands]
        contents = _Contents(
            rule.table,
            terms=sum(summand.terms for summand in summands) + (rule.kind is Kind.WRITE),
            has_dense=any(summand.has_dense for summand in summands),
            carries=tuple(carry for summand in summands for carry in summand.carries),
        )
        if contents.terms + len(contents.carries) > _MOST_TERMS_PER_VALUE * (len(self.rules) + 1):
            return
        self.rules[equation] = rule
        self._contents[equation.results[0]] = contents

    def _rule_for(self, equation: Equation) -> Rule | None:
        if len(equation.results) != 1 or not _is_real(equation.results[0]):
            return None
        (result,) = equation.results
        table = writes.written_shape(equation.traced)
        if table is not None and table in self._shapes:
            summands = (0,) if writes.has_base(equation) else ()
            is_by_rows = writes.adds_whole_rows(equation, table)
            return Rule(Kind.WRITE, table, summands) if is_by_rows else None
        if _table_of(result) in self._shapes and number_in(result) == 0:
            return Rule(Kind.SUM, _table_of(result), ())

        places = [i for i, operand in enumerate(equation.operands) if operand in self._contents]
        if not places:
            return None
        contents = self._contents[equation.operands[places[0]]]
        if result.aval.size != math.prod(contents.table):
            return None
        if _is_sum(equation) or _is_reshape(equation):
            return Rule(Kind.SUM, contents.table, tuple(range(len(equation.operands))))
        if equation.name in _MOVES and not contents.carries:
            return Rule(Kind.MOVE, contents.table, (0,))
        if not contents.has_only_terms or len(places) != 1:
            return None
        if equation.name == "convert_element_type":
            return Rule(Kind.CAST, contents.table, (0,))
        if _is_scaling(equation, places[0]):
            return Rule(Kind.SCALE, contents.table, (places[0],))
        return None

    def _find_contents_of_call(self, call: Equation) -> None:
        (body,) = self._graphs_of(call)
        self._copy_contents(call.operands, body.arguments)
        self._find_contents(body)
        self._copy_contents(body.results, call.results)

    def _find_contents_of_scan(self, scan: Equation) -> None:
        """A carry can be held if each step only adds terms to it."""
        (body,) = self._graphs_of(scan)
        constants, carries = jaxprs.scan_counts(scan.traced)
        places = [i for i in range(carries) if self._may_be_held(scan.results[i])]
        for i in places:
            carry = body.arguments[constants + i]
            self._contents[carry] = _Contents(_table_of(carry), carries=(carry,))
        self._find_contents(body)
        for i in places:
            carry = body.arguments[constants + i]
            step = self._contents_as(body.results[i], _table_of(carry))
            if step.has_dense or step.carries != (carry,):
                self._ruled_out.add(scan.results[i])
                continue
            initial = self._contents_as(scan.operands[constants + i], step.table)
            terms = initial.terms + step.terms
            self._contents[scan.results[i]] = dataclasses.replace(initial, terms=terms)

    def _find_contents_of_cond(self, cond: Equation) -> None:
        branches = self._graphs_of(cond)
        for branch in branches:
            self._find_contents(branch)
        for i, result in enumerate(cond.results):
            if not self._may_be_held(result):
                continue
            table = _table_of(result)
            choices = [self._contents_as(branch.results[i], table) for branch in branches]
            if all(choice.has_only_terms for choice in choices):
                self._contents[result] = _Contents(table, sum(choice.terms for choice in choices))

    # Against the equations: how each value is read.

    def _find_reads(self, graph: Graph) -> None:
        for equation in reversed(graph.equations):
            if equation.name in ("scan", "cond"):
                self._rule_out_computed_results(equation)
            if equation in self.rules:
                self._find_reads_by_rule(equation)
            elif equation.name == "optimization_barrier":
                self._copy_reads(equation.results, equation.operands)
            elif not self.holds_a_result(equation):
                self.computed.update(equation.operands)
            elif equation.name == "scan":
                self._find_reads_of_scan(equation)
            elif equation.name == "cond":
                self._find_reads_of_cond(equation)
            else:
                (body,) = self.bodies[equation]
                self._copy_reads(equation.results, body.results)
                self._find_reads(body)
                self._copy_reads(body.arguments, equation.operands)

    def _read_as_parts(self, value: Value, table: TableShape) -> None:
        if value in self._contents and self._contents[value].table == table:
            self.held[value] = table
        else:
            self.computed.add(value)

    def _copy_reads(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source in self.held:
                self.held[target] = self.held[source]
            if source in self.computed or target not in self._contents:
                self.computed.add(target)

    def _rule_out_computed_results(self, equation: Equation) -> None:
        """A scan or cond runs once, and gives each result either as terms or as an array."""
        for result in equation.results:
            is_only_held = result in self.held and result not in self.computed
            if result in self._contents and not is_only_held:
                self._ruled_out.add(result)
                self.held.pop(result, None)

    def _find_reads_by_rule(self, equation: Equation) -> None:
        rule = self.rules[equation]
        (result,) = equation.results
        if result in self.computed:
            self.computed.update(equation.operands)
        if result not in self.held:
            return
        for i, operand in enumerate(equation.operands):
            if i in rule.summands:
                self._read_as_parts(operand, rule.table)
            else:
                self.computed.add(operand)

    def _find_reads_in_body(self, equation: Equation, body: Graph) -> None:
        for outside, inside in zip(equation.results, body.results, strict=True):
            if outside in self.held:
                self._read_as_parts(inside, self.held[outside])
            else:
                self.computed.add(inside)
        self._find_reads(body)

    def _find_reads_of_scan(self, scan: Equation) -> None:
        (body,) = self.bodies[scan]
        self._find_reads_in_body(scan, body)
        constants, carries = jaxprs.scan_counts(scan.traced)
        results_by_place = dict(enumerate(scan.results[:carries], constants))
        for i, operand in enumerate(scan.operands):
            result = results_by_place.get(i)
            if result is None or result not in self.held:
                self.computed.add(operand)
            elif body.arguments[i] in self.computed:  # A step reads the sum so far.
                self._ruled_out.add(result)
                self.computed.add(operand)
            else:
                self._read_as_parts(operand, self.held[result])

    def _find_reads_of_cond(self, cond: Equation) -> None:
        for branch in self.bodies[cond]:
            self._find_reads_in_body(cond, branch)
        self.computed.update(cond.operands)


def _table_of(value: Value) -> TableShape:
    return matrix_shape(value.aval.shape)


def _is_real(value: Value) -> bool:
    """Terms are of real floats. A token has no dtype."""
    return isinstance(value.aval, ShapedArray) and jnp.issubdtype(value.aval.dtype, jnp.floating)


def _is_sum(equation: Equation) -> bool:
    """Of operands that are not broadcast."""
    if equation.name not in ("add", "add_any"):
        return False
    return all(operand.aval.size == equation.results[0].aval.size for operand in equation.operands)


def _is_reshape(equation: Equation) -> bool:
    """Whether it keeps the elements and their order, given that it keeps their number."""
    if equation.name not in _RESHAPES:
        return False
    parameter = {"reshape": "dimensions", "transpose": "permutation"}.get(equation.name)
    order = equation.params[parameter] if parameter else None
    moved = [axis for axis in order or () if equation.operands[0].aval.shape[axis] != 1]
    return moved == sorted(moved)


def _is_scaling(equation: Equation, place: int) -> bool:
    """Whether it multiplies or divides the operand at `place` by a scalar."""
    if equation.name != "mul" and (equation.name, place) != ("div", 0):
        return False
    keeps_dtype = equation.results[0].aval.dtype == equation.operands[place].aval.dtype
    return keeps_dtype and equation.operands[1 - place].aval.ndim == 0
