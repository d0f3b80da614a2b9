"""Lets the linear scan of a derivative compute again what the forward scan would save for it.

JAX saves every value that the derivative reads: for an HMM, a matrix in each step. A kernel would
rather save the carries and repeat the step, since it waits on latencies and not on arithmetic. This
comes after differentiation, so it cannot change what a custom rule means.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax import Array

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, bind, from_jaxpr
from jaxops._src.primitives.loop.reading.axis_labels import term_count
from jaxops._src.primitives.loop.scans import Scan, read_scan

# The step is then in both kernels, and the second must still fit.
_MOST_EQUATIONS = 1000
# A product of so many terms has an exchange and a long sum on the step's critical path.
_COSTLY_TERMS = 16
_COSTLY = {
    *("random_bits", "erf_inv", "random_gamma", "random_poisson"),
    *("random_gamma_grad", "igamma_grad_a"),
}


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.aval.size * value.aval.dtype.itemsize for value in set(values))


def _is_costly(equation: Equation) -> bool:
    if equation.name != "dot_general":
        return equation.name in _COSTLY
    return term_count(equation) >= _COSTLY_TERMS


class Recomputation(NamedTuple):
    forward: Scan
    linear: Scan
    residuals: dict[int, Value]  # by their places among the linear scan's operands
    repeated: Graph  # from the forward step's constants, saved values and slices to the residuals
    saved: list[Value]

    def run(self, graph: Graph, operands: Sequence[Array]) -> list[Array]:
        """`graph` holds both scans."""
        forward, linear = self.forward, self.linear
        arrays = dict[Value, Array]()

        def apply(equation: Equation, given: list[Array]) -> Sequence[Array]:
            if equation is forward.equation:
                step = forward.step
                longer = Graph(step.arguments, step.equations, step.results + self.saved)
                results = forward.run(longer.run, given)
                arrays.update(zip(step.arguments, given, strict=True))
                arrays.update(zip(self.saved, results[len(step.results) :], strict=True))
                return results[: len(step.results)]
            return (
                self._linear(given, arrays)
                if equation is linear.equation
                else bind(equation, given)
            )

        return graph.run(operands, apply)

    def _linear(self, given: list[Array], of_forward: dict[Value, Array]) -> list[Array]:
        linear = self.linear
        all_constants = self.forward.step.arguments[: self.forward.constant_count]
        constants = [value for value in self.repeated.arguments if value in all_constants]
        stacked = [value for value in self.repeated.arguments if value not in all_constants]
        places = [place for place in range(len(given)) if place not in self.residuals]
        arguments = [self.residuals.get(i, value) for i, value in enumerate(linear.step.arguments)]
        rest = from_jaxpr(jaxprs.body_of(linear.equation.traced), lambda _: False, arguments)
        step = Graph(
            [*constants, *(arguments[place] for place in places), *stacked],
            self.repeated.equations + rest.equations,
            rest.results,
        )
        operands = [of_forward[value] for value in constants] + [given[place] for place in places]
        operands += [of_forward[value] for value in stacked]
        wider = linear._replace(constant_count=len(constants) + linear.constant_count)
        return wider.run(step.run, operands)


def _residuals(forward: Scan, linear: Scan, graph: Graph) -> dict[int, Value]:
    pairs = list(zip(forward.equation.results, forward.step.results, strict=True))
    rows = dict(pairs[forward.carry_count :])
    return {
        place: rows[stack]
        for place, stack in enumerate(linear.equation.operands)
        if place >= linear.first_stack and stack in rows and stack not in graph.results
    }


def find_fusion(graph: Graph) -> Recomputation | None:
    """Transposing moves the repeated work to a scan without carries. This moves it back."""
    scans = [read_scan(equation) for equation in graph.equations if equation.name == "scan"]
    if len(scans) != 2 or scans[0].carry_count:
        return None
    mapping, linear = scans
    if mapping.equation.params["length"] != linear.equation.params["length"]:
        return None
    residuals = _residuals(mapping, linear, graph)
    repeated = mapping.step.between(mapping.step.arguments, residuals.values())
    return Recomputation(mapping, linear, residuals, repeated, saved=[])


def find_recomputation(graph: Graph, linear_values: set[Value]) -> Recomputation | None:
    """For a linearized scan, if it would save less. `linear_values` follow from the tangents."""
    scans = [equation for equation in graph.equations if equation.name == "scan"]
    if [scan.results[0] in linear_values for scan in scans] != [False, True]:
        return None
    forward, linear = map(read_scan, scans)
    step = forward.step
    if any(scans[0].params[name] != scans[1].params[name] for name in ("length", "reverse")):
        return None
    # In the next derivative, a custom VJP would see its cotangent in two parts.
    inner = [jaxprs.kind_of(equation) for equation in jaxprs.walk(scans[0].traced)]
    if "custom_vjp_call" in inner or len(inner) > _MOST_EQUATIONS:
        return None

    residuals = _residuals(forward, linear, graph)
    costly = [value for one in step.equations if _is_costly(one) for value in one.results]
    repeated = step.between([*step.arguments, *costly], residuals.values())
    read = {*repeated.results, *(value for one in repeated.equations for value in one.operands)}
    arguments = [value for value in repeated.arguments if value in read]
    given = {*step.arguments[: forward.constant_count], *step.arguments[forward.first_stack :]}
    saved = [value for value in arguments if value not in given]

    pairs = list(zip(step.arguments, scans[0].operands, strict=True))[forward.first_stack :]
    kept_longer = [row for row, stack in pairs if row in read and stack not in scans[1].operands]
    if _bytes(saved + kept_longer) >= _bytes(residuals.values()):
        return None
    repeated = Graph(arguments, repeated.equations, repeated.results)
    return Recomputation(forward, linear, residuals, repeated, saved)
