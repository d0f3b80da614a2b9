"""Reads a part's next carry as `factor * carry + offset`, element by element."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Value, bind, number_in
from jaxops._src.programs.loops.complex_halves import whole_equations
from jaxops._src.programs.loops.splitting import Part
from jaxops._src.programs.rule import LeftAloneError

_IDENTITIES = {"convert_element_type", "copy", "name", "pvary"}
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


class Affine(NamedTuple):
    """`factor * where(cuts, 0, carry) + offset`. Each array broadcasts to [time, *shape].

    An array that went through arithmetic is wide. Any other is still the user's own.
    """

    factor: Array | None = None  # None is 1.
    offset: Array | None = None  # None is 0.
    cuts: Array | None = None  # where a selection discards the carry, be it NaN


def check_affine(part: Part) -> None:
    """Raises `LeftAloneError` unless `affine_step` can read the part."""
    if len(part.carries) > 1:
        places = " and ".join(str(part.place_of(carry)) for carry in part.carries[:2])
        raise LeftAloneError(f"its carries {places} depend on each other, with no product between")
    (carry,) = part.carries
    for equation in whole_equations(part):
        if obstacle := _obstacle(equation, part):
            reason = f"its step is not affine in carry {part.place_of(carry)}, as it has {obstacle}"
            raise LeftAloneError(reason, equation)
    if any(equation.name in _MOVES for equation in part.equations):
        _check_elements_stay(part)


def _obstacle(equation: Equation, part: Part) -> str | None:
    name = equation.name
    recurs = [operand in part.recurring for operand in equation.operands]
    is_linear = {
        **dict.fromkeys([*_IDENTITIES, *_MOVES, "add", "add_any", "sub", "neg"], True),
        "mul": not all(recurs),
        "div": not recurs[-1] and not jnp.issubdtype(part.carries[0].aval.dtype, np.integer),
        "select_n": len(recurs) == 3 and equation.operands[0].aval.dtype == np.bool_,
    }
    if not is_linear.get(name):
        return f"the operation {name}"
    aval = equation.results[0].aval
    if aval.dtype != part.carries[0].aval.dtype:
        return "a cast, which must round in every step"
    if aval.size != part.carries[0].aval.size:
        return "a broadcast of that carry"
    has_own_parameters = name in _IDENTITIES | _MOVES
    if not has_own_parameters and any(value is not None for value in equation.params.values()):
        return f"the operation {name} with a parameter"
    return None


def _check_elements_stay(part: Part) -> None:
    """The step may transpose and reshape its carry, if each element meets only itself."""
    (carry,) = part.carries
    first = np.arange(carry.aval.size).reshape(carry.aval.shape)
    elements = {carry: first}
    for equation in whole_equations(part):
        given, *others = (elements[value] for value in equation.operands if value in elements)
        if not all(np.array_equal(given, other) for other in others):
            raise LeftAloneError("its step mixes the elements of its carry", equation)
        order = equation.params.get("permutation") or equation.params.get("dimensions")
        if order and equation.name != "squeeze":
            given = given.transpose(order)
        (result,) = equation.results
        elements[result] = given.reshape(result.aval.shape)
    if not np.array_equal(elements[part.next[0]], first):
        raise LeftAloneError("its step mixes the elements of its carry", part.equations[-1])


def affine_step(part: Part, operands: Mapping[Value, Array]) -> Affine:
    """`operands` has an array for each of the part's, which broadcasts to [time, *shape]."""
    known = {part.carries[0]: Affine()}
    for equation in whole_equations(part):
        known[equation.results[0]] = _apply(equation, known, operands)
    return known[part.next[0]]


def _apply(
    equation: Equation, known: Mapping[Value, Affine], operands: Mapping[Value, Array]
) -> Affine:
    rank = 1 + equation.results[0].aval.ndim

    def read(value: Value) -> Affine | Array:
        if value in known:
            return known[value]
        array = operands[value]  # A scalar has only the axis of time.
        return array.reshape(array.shape + (1,) * (rank - array.ndim))

    def read_term(value: Value) -> Affine | Array | None:
        return None if number_in(value) == 0 else read(value)

    first, *others = equation.operands
    match equation.name:
        case "add" | "add_any":
            return _sum(read_term(first), read_term(others[0]))
        case "sub":
            return _sum(read_term(first), _negated(read_term(others[0])))
        case "select_n":
            if_false, if_true = map(read_term, others)
            return _selected(_as_array(read(first)), if_true, if_false)
        case "neg":
            return _scaled(known[first], _number(-1, first, rank))
        case "mul":
            state, scale = sorted(equation.operands, key=lambda value: value not in known)
            return _scaled(known[state], _as_array(read(scale)))
        case "div":
            return _divided(known[first], _as_array(read(others[0])))
    if equation.name in _MOVES:
        return jax.tree.map(lambda array: _moved(equation, array), known[first])
    return known[first]


def _as_array(operand: Affine | Array) -> Array:
    assert not isinstance(operand, Affine)
    return operand


def _number(number: int, like: Value, rank: int) -> Array:
    return jnp.full((1,) * rank, number).astype(like.aval.dtype)


def _wide(array: Array) -> Array:
    return array.astype(accumulation_dtype(array.dtype))


def _moved(equation: Equation, array: Array) -> Array:
    whole = jnp.broadcast_to(array, (len(array), *equation.operands[0].aval.shape))
    return jax.vmap(lambda row: bind(equation, [row])[0])(whole)


def _negated(term: Affine | Array | None) -> Affine | Array | None:
    if not isinstance(term, Affine):
        return None if term is None else -term
    factor = jnp.asarray(-1) if term.factor is None else -term.factor
    return Affine(factor, None if term.offset is None else -term.offset, term.cuts)


def _scaled(term: Affine, scale: Array) -> Affine:
    factor = scale if term.factor is None else _wide(term.factor) * _wide(scale)
    offset = None if term.offset is None else _wide(term.offset) * _wide(scale)
    return Affine(factor, offset, term.cuts)


def _divided(term: Affine, divisor: Array) -> Affine:
    factor = (1 if term.factor is None else _wide(term.factor)) / _wide(divisor)
    offset = None if term.offset is None else _wide(term.offset) / _wide(divisor)
    return Affine(factor, offset, term.cuts)


def _offset_of(term: Affine | Array | None) -> Array | None:
    return term.offset if isinstance(term, Affine) else term


def _factor_of(term: Affine) -> Array | int:
    """Zero at its cuts."""
    factor = 1 if term.factor is None else _wide(term.factor)
    return factor if term.cuts is None else jnp.where(term.cuts, 0, factor)


def _sum(left: Affine | Array | None, right: Affine | Array | None) -> Affine:
    offsets = [offset for offset in map(_offset_of, (left, right)) if offset is not None]
    if len(offsets) == 2:
        offsets = [_wide(offsets[0]) + _wide(offsets[1])]
    offset = offsets[0] if offsets else None
    first, *others = (term for term in (left, right) if isinstance(term, Affine))
    if not others:
        return first._replace(offset=offset)
    (second,) = others
    cuts = None if first.cuts is None or second.cuts is None else first.cuts & second.cuts
    return Affine(jnp.asarray(_factor_of(first) + _factor_of(second)), offset, cuts)


def _selected(
    flag: Array, if_true: Affine | Array | None, if_false: Affine | Array | None
) -> Affine:
    def choose(options: list[Array | int | None], default: int) -> Array | None:
        if all(option is None for option in options):
            return None
        first, second = (default if option is None else option for option in options)
        return jnp.where(flag, first, second)

    terms = if_true, if_false
    offset = choose(list(map(_offset_of, terms)), 0)
    cuts = choose([term.cuts if isinstance(term, Affine) else True for term in terms], False)
    # A factor that is not selected may be NaN, which a later product's gradient would meet.
    factor = choose([term.factor if isinstance(term, Affine) else None for term in terms], 1)
    return Affine(factor, offset, cuts)
