"""Runs the parts of a step that do not recur: once for constants, and for all steps at once.

A scan adds up a constant's gradient in that constant's dtype. So where the step casts a float32
weight to bfloat16, the sum over steps is in float32, and a hoisted cast must not round it. The cast
value therefore stays in float32, rounded, until it meets one that varies.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence, Set

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util

from jaxops._src.codegen.rounding import round_to
from jaxops._src.codegen.table import ELEMENTWISE
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import NATIVE_FLOATS, accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, Value, bind, from_jaxpr
from jaxops._src.primitives.cells.custom_calls import traced_rule
from jaxops._src.programs import calls
from jaxops._src.programs.loops.loop import Loop
from jaxops._src.programs.rule import LeftAloneError

Arrays = dict[Value, Array]

# XLA fuses these into their users, and they mean the same in a wider dtype.
FUSED = (ELEMENTWISE - {"bitcast_convert_type"}) | {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad", "pvary", "name"),
    *("concatenate", "split", "stack", "unstack", "slice", "dynamic_slice"),
}
# These are known to run for all steps at once as they do for one.
_HOISTED = FUSED | jaxprs.CUSTOM_CALLS | {
    *("dot_general", "conv_general_dilated", "gather", "dynamic_update_slice", "iota", "tile"),
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_or", "reduce_and"),
    *("argmax", "argmin", "cumsum", "reduce_window_sum", "reduce_window_max"),
    *("bitcast_convert_type", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("complex", "real", "imag", "conj", "erf_inv", "lgamma", "digamma", "nextafter"),
    *("random_bits", "random_split", "random_fold_in", "random_seed"),
    *("random_wrap", "random_unwrap", "random_clone", "threefry2x32"),
}  # fmt: skip
# In half precision, these would round the sum over steps of a constant's gradient.
_SUM_GRADIENTS_AS_NARROW = {"conv_general_dilated", "dynamic_update_slice"}


def can_hoist(equation: Equation, *, with_rule: bool = True) -> bool:
    """Whether it can run for all steps at once."""
    if equation.name not in _HOISTED or any(map(_is_mapped_unlike_alone, equation.operands)):
        return False
    if equation.name in _SUM_GRADIENTS_AS_NARROW:
        dtype = equation.results[0].aval.dtype
        return accumulation_dtype(dtype) == dtype
    if equation.name not in jaxprs.CUSTOM_CALLS:
        return True
    body = from_jaxpr(jaxprs.body_of(equation.traced)).equations
    rule = traced_rule(equation).equations if with_rule else []
    return all(can_hoist(inner, with_rule=False) for inner in body + rule)


def _is_mapped_unlike_alone(value: Value) -> bool:
    """Under `vmap`, any generator but Threefry may draw other numbers than it does for one key."""
    dtype = value.aval.dtype
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and str(dtype) != "key<fry>"


def check_checkpointed_rules(loop: Loop, in_cells: Set[Equation]) -> None:
    """Where a scan drops inner rules, a checkpoint in it keeps them for what it computes again.

    The cells' primitives do the same, but `as_in_scan` cannot. It makes no difference to JAX's own
    rules, which are true derivatives. `in_cells` has the equations behind the cells' products.
    """
    if not (loop.has_checkpoint and jaxprs.SCAN_DROPS_INNER_RULES):
        return
    for equation in loop.step.equations:
        is_users = equation.name == "custom_jvp_call" and not calls.is_of_jax(equation.traced)
        if is_users and equation not in in_cells:
            reason = "before jax 0.12, a checkpoint changes this custom rule's second derivative"
            raise LeftAloneError(reason, equation)


def constant_arrays(loop: Loop, constants: Sequence[Array]) -> Arrays:
    """Every value of the step that is the same in all steps. A float may be wider than its type."""
    equations = [
        equation for equation in loop.step.equations if loop.per_step.isdisjoint(equation.results)
    ]
    values = [*loop.constants, *(result for equation in equations for result in equation.results)]
    arrays = Graph(loop.constants, equations, values).run(constants, _apply_to_constants)
    return dict(zip(values, arrays, strict=True))


def one_step(graph: Graph, constants: Arrays, *arguments: Array) -> list[Array]:
    """Runs equations of a step, which may read `constants` besides the graph's arguments."""
    whole = Graph([*constants, *graph.arguments], graph.equations, graph.results)
    arrays = whole.run([*constants.values(), *arguments], _apply_in_step)
    return list(map(with_dtype_of, graph.results, arrays))


def with_dtype_of(value: Value, array: Array) -> Array:
    dtype = value.aval.dtype
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)


def as_in_scan(
    function: Callable[[list[Array]], list[Array]], arrays: Sequence[Array]
) -> list[Array]:
    """`function(arrays)`, with the second derivatives that its custom rules have in a scan."""
    if not jaxprs.SCAN_DROPS_INNER_RULES:
        return function(list(arrays))
    stacks = [jnp.asarray(array)[None] for array in arrays]
    _, results = lax.scan(lambda _, rows: (None, function(rows)), None, stacks, length=1)
    return [result[0] for result in results]


def is_one_step(scan: Equation) -> bool:
    """Whether `as_in_scan` made it."""
    body = jaxprs.without_constants(jaxprs.body_of(scan.traced))
    return body.debug_info.func_filename == __file__


@contextlib.contextmanager
def _at_line_of(equation: Equation) -> Iterator[None]:
    with source_info_util.user_context(equation.traced.source_info.traceback):
        yield


def _held_wide(equation: Equation, operands: Sequence[Array]) -> list[int]:
    """The places of the operands that are wider than their types."""
    pairs = enumerate(zip(operands, equation.operands, strict=True))
    return [i for i, (array, value) in pairs if jax.typeof(array).dtype != value.aval.dtype]


def _apply_wide(equation: Equation, operands: Sequence[Array]) -> list[Array]:
    """In the widest dtype that an operand is held in, if the equation allows that."""
    places = _held_wide(equation, operands)
    dtypes = [value.aval.dtype for value in equation.operands]
    if places and (equation.name in FUSED or equation.name == "gather"):
        widest = max((operands[place].dtype for place in places), key=lambda dtype: dtype.itemsize)
        dtypes = [widest if dtype in NATIVE_FLOATS else dtype for dtype in dtypes]
    if places:
        operands = list(map(lax.convert_element_type, operands, dtypes))
    with _at_line_of(equation):
        if equation.name in jaxprs.CUSTOM_CALLS:
            return as_in_scan(functools.partial(bind, equation), operands)
        return bind(equation, operands)


def _apply_to_constants(equation: Equation, operands: list[Array]) -> list[Array]:
    if equation.name == "convert_element_type":
        old, new = jax.typeof(operands[0]).dtype, equation.results[0].aval.dtype
        if old in NATIVE_FLOATS and new in NATIVE_FLOATS and new.itemsize < old.itemsize:
            return [round_to(jnp.asarray(operands[0]), new)]
    return _apply_wide(equation, operands)


def _apply_in_step(equation: Equation, operands: list[Array]) -> list[Array]:
    places = _held_wide(equation, operands)
    if not places:
        return _apply_wide(equation, operands)
    if equation.name == "dot_general" and len(places) == 1:
        return [_product_with_wide_gradient(equation, operands, places[0])]
    results = zip(_apply_wide(equation, operands), equation.results, strict=True)
    return [array.astype(value.aval.dtype) for array, value in results]


def _product_with_wide_gradient(equation: Equation, operands: Sequence[Array], side: int) -> Array:
    """The narrow product, whose gradient in the operand on `side` is summed wide."""
    dtype = equation.results[0].aval.dtype

    def replaced(arrays: Sequence[Array], place: int, new: Array) -> list[Array]:
        return [new if i == place else old for i, old in enumerate(arrays)]

    @jax.custom_jvp
    def product(*arrays: Array) -> Array:
        return _apply_wide(equation, arrays)[0]

    def push_forward(arrays: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        terms = []
        if not isinstance(tangents[1 - side], SymbolicZero):
            terms += _apply_wide(equation, replaced(arrays, 1 - side, tangents[1 - side]))
        if not isinstance(tangents[side], SymbolicZero):
            wide = [array.astype(arrays[side].dtype) for array in arrays]
            left, right = replaced(wide, side, tangents[side])
            params = equation.params
            term = lax.dot_general(left, right, params["dimension_numbers"], params["precision"])
            terms.append(term.astype(dtype))
        return product(*arrays), sum(terms[1:], terms[0])

    product.defjvp(push_forward, symbolic_zeros=True)
    return product(*operands)
