"""Recognizes an LSTM, a GRU or a tanh RNN in a cell, for the CPU's kernels, which have only those.

Sums and products are multiplied out first, so `z * h + (1 - z) * n` and `n + z * (h - n)` are the
same polynomial in h, n and z.
"""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression
from jaxops._src.primitives import recurrence
from jaxops._src.primitives.cells.cell import Cell

# A stock cell has some 30, and more could make the polynomials large.
_MOST_EXPRESSIONS = 64
_MOST_TERMS = 16

Monomial = tuple[Expression, ...]
Polynomial = Mapping[Monomial, float]


class Gate(NamedTuple):
    """Its argument is `sign * (products[product] + input)`."""

    product: int
    input: Expression
    sign: int = 1


class StockCell(NamedTuple):
    kind: recurrence.Cell
    gates: Sequence[Gate]  # in the kernels' order
    candidate_bias: Expression | None = None  # of a GRU, which its reset gate multiplies


class _NoMatchError(Exception):
    pass


def stock_cell(cell: Cell, shared: Set[Expression]) -> StockCell | None:
    """`shared` has the parameters that are the same for all sequences."""
    ordered = ex.in_order(cell.next)
    is_plain = not cell.outputs and cell.stage_count == 1 and cell.dtype == cell.real
    if not is_plain or len(ordered) > _MOST_EXPRESSIONS:
        return None
    reader = _Reader(cell, ex.depending_on([*cell.states, *cell.products], ordered), shared)
    readers = {(2, 4): reader.lstm, (1, 3): reader.gru, (1, 1): reader.rnn}
    if (len(cell.states), cell.gates) not in readers:
        return None
    try:
        found = readers[len(cell.states), cell.gates]()
    except _NoMatchError:
        return None
    return found if len({gate.product for gate in found.gates}) == cell.gates else None


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatchError


def _monomial(*factors: Expression) -> Monomial:
    return tuple(sorted(factors, key=id))


class _Reader:
    def __init__(self, cell: Cell, recurring: Set[Expression], shared: Set[Expression]) -> None:
        self._cell = cell
        self._recurring = recurring
        self._shared = shared
        self._expanded = functools.cache(self._expand)

    def rnn(self) -> StockCell:
        return StockCell(recurrence.Cell.TANH, [self._gate(self._cell.next[0], "tanh")])

    def lstm(self) -> StockCell:
        """c' = f * c + i * g, and h' = o * tanh(c')."""
        new_h, new_c = self._cell.next
        c = self._cell.states[1]
        (product,) = self._unit_terms(new_h, 1)
        o, squashed = self._sigmoid_first(product)
        _require(squashed.operation == "tanh" and squashed.operands == (new_c,))
        kept, added = sorted(self._unit_terms(new_c, 2), key=lambda term: c not in term)
        f, old = self._sigmoid_first(kept)
        _require(old is c)
        i, g = self._sigmoid_first(added)
        gates = [(i, "logistic"), (f, "logistic"), (g, "tanh"), (o, "logistic")]
        return StockCell(recurrence.Cell.LSTM, list(itertools.starmap(self._gate, gates)))

    def gru(self) -> StockCell:
        """h' = z * h + (1 - z) * n, where n = tanh(x + r * (product + bias))."""
        h = self._cell.states[0]
        terms = self._expanded(self._cell.next[0])
        factors = {factor for term in terms for factor in term} - {h}
        z, n = self._sigmoid_first(tuple(factors))
        keeps = {_monomial(z, h): 1, (n,): 1, _monomial(z, n): -1}
        replaces = {_monomial(z, n): 1, (h,): 1, _monomial(z, h): -1}  # 1 - z is sigmoid(-a).
        _require(terms in (keeps, replaces) and n.operation == "tanh")
        update = self._gate(z, "logistic")._replace(sign=1 if terms == keeps else -1)

        candidate = self._expanded(n.operands[0])
        gated = [term for term in candidate if not set(term).isdisjoint(self._cell.products)]
        _require(len(gated) == 1 and candidate[gated[0]] == 1)
        r, product = self._sigmoid_first(gated[0])
        _require(product in self._cell.products)
        rest = {term: factor for term, factor in candidate.items() if term != gated[0]}
        x = self._total({term: factor for term, factor in rest.items() if r not in term})
        bias_terms = {_without(term, r): factor for term, factor in rest.items() if r in term}
        bias = self._total(bias_terms)
        symbols = {value for value in ex.in_order([bias]) if value.operation == "symbol"}
        _require(symbols <= self._shared)
        gates = [self._gate(r, "logistic"), update, Gate(self._cell.products.index(product), x)]
        return StockCell(recurrence.Cell.GRU, gates, bias)

    def _unit_terms(self, expression: Expression, count: int) -> list[Monomial]:
        terms = self._expanded(expression)
        _require(list(terms.values()) == [1] * count)
        return list(terms)

    @staticmethod
    def _sigmoid_first(term: Monomial) -> Sequence[Expression]:
        _require(len(term) == 2)
        return sorted(term, key=lambda factor: factor.operation != "logistic")

    def _gate(self, activated: Expression, function: str) -> Gate:
        _require(activated.operation == function)
        terms = self._expanded(activated.operands[0])
        found = [product for product in self._cell.products if terms.get((product,)) == 1]
        _require(found)
        rest = {term: factor for term, factor in terms.items() if term != (found[0],)}
        return Gate(self._cell.products.index(found[0]), self._total(rest))

    def _total(self, terms: Polynomial) -> Expression:
        """Of terms that must not recur."""
        real = self._cell.real
        total = ex.number(0, real)
        for term, factor in terms.items():
            _require(self._recurring.isdisjoint(term))
            product = functools.reduce(ex.multiply, term, ex.number(factor, real))
            total = ex.add(total, product)
        return total

    def _expand(self, expression: Expression) -> Polynomial:
        if expression.operation == "number":
            return {(): ex.value_of(expression)}
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
        if expression not in self._recurring or expression.operation not in (*signs, "mul"):
            return {(expression,): 1}
        operands = [self._expanded(operand) for operand in expression.operands]
        terms = collections.defaultdict[Monomial, float](float)
        if expression.operation == "mul":
            pairs = itertools.product(*(operand.items() for operand in operands))
            for (left, a), (right, b) in pairs:
                terms[_monomial(*left, *right)] += a * b
        else:
            for sign, operand in zip(signs[expression.operation], operands, strict=True):
                for term, factor in operand.items():
                    terms[term] += sign * factor
        # Terms that cancel stay, so that they fail the match: infinity minus infinity is not zero.
        _require(len(terms) <= _MOST_TERMS and max(map(len, terms)) <= _MOST_TERMS)
        return dict(terms)


def _without(term: Monomial, factor: Expression) -> Monomial:
    place = term.index(factor)
    return term[:place] + term[place + 1 :]
