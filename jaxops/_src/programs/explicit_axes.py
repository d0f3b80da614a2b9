"""Lets the rules work on a mesh with Explicit axes.

There, JAX puts a change of types around most gathers, which would hide a pattern. And the rules for
loops trace pieces of a step at other shapes, which types that name mesh axes would refuse. So the
rules see a twin of the program, with those axes made Auto. A replacement runs on those too, and its
results get the site's own types.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.core.jaxprs import AnyJaxpr
from jaxops._src.primitives.loop.reading import flattening
from jaxops._src.programs import bodies, calls, custom_rules
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Rule, Settings

Jaxpr = TypeVar("Jaxpr", bound=AnyJaxpr)
Result = TypeVar("Result")

# Their bodies get twins too. Any other that holds a program keeps its Explicit axes.
_CONTAINERS = {*jaxprs.CALLS, *calls.LOOPS, "cond"}
_MOVES = ("reshard", "sharding_constraint")
_OF_SCALARS = ("scatter", "reduce", "select_and_scatter")  # prefixes; their bodies have no axes


def for_site(rule: Rule[Any], site: Equation, graph: Graph) -> Rule[Any]:
    """`rule`, or one that shows it the site's twin."""
    if graph not in _MESHES:
        _MESHES[graph] = _explicit_mesh_of(*(equation.traced for equation in graph.equations))
    mesh = _MESHES[graph]
    if mesh is None or all(one.empty for one in _meshes_of(site.traced)):
        return rule
    return _OnTwin(rule, mesh)


class _Plan(NamedTuple):
    of_twin: Hashable
    shardings: tuple[NamedSharding, ...]  # of the site's results


@dataclasses.dataclass(frozen=True)
class _OnTwin:
    rule: Rule[Any]
    mesh: AbstractMesh

    @property
    def sites(self) -> frozenset[str]:
        return self.rule.sites

    def match(self, site: Equation, graph: Graph) -> Match[_Plan] | None:
        if graph not in _TWINS:
            _TWINS[graph] = _Twins(_automatic(self.mesh)).of_graph(graph)
        twin = _TWINS[graph]
        if (twin_site := twin.site_for(site)) is None:
            return None
        with jax.sharding.use_abstract_mesh(_automatic(self.mesh)):
            match = self.rule.match(twin_site, twin.graph)
        if match is None:
            return None
        if not all(value in twin.originals for value in match.operands):
            raise LeftAloneError("it reads from a call that keeps its Explicit axes")
        shardings = tuple(result.aval.sharding for result in site.results)
        return Match(
            _Plan(match.plan, shardings), [twin.originals[value] for value in match.operands]
        )

    def cost(self, plan: _Plan, settings: Settings) -> Gain:
        with jax.sharding.use_abstract_mesh(_automatic(self.mesh)):
            return self.rule.cost(plan.of_twin, settings)

    def emit(
        self, plan: _Plan, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        current, automatic = jax.sharding.get_abstract_mesh(), _automatic(self.mesh)
        # What is on no mesh goes on the site's, so that no cotangent or result has the twin's.
        whole = NamedSharding(self.mesh if current.empty else current, jax.P())
        arrays = [_on_a_mesh(operand, whole.mesh.abstract_mesh) for operand in operands]
        arrays = [_retyped(array, NamedSharding(automatic, jax.P())) for array in arrays]
        with jax.sharding.use_abstract_mesh(automatic):
            results = self.rule.emit(plan.of_twin, arrays, settings, rewrite)
        shardings = (whole if sharding.mesh.empty else sharding for sharding in plan.shardings)
        return list(map(_retyped, results, shardings))


def _on_a_mesh(array: Array, mesh: AbstractMesh) -> Array:
    """Not by `reshard`, whose transpose on jax 0.10 leaves a cotangent on any mesh of the call."""
    if not jax.typeof(array).sharding.mesh.empty:
        return array
    with jax.sharding.use_abstract_mesh(mesh):
        return lax.squeeze(lax.expand_dims(array, [0]), [0])


def _retyped(array: Array, sharding: NamedSharding) -> Array:
    """Along Auto axes, nothing moves."""
    if jax.typeof(array).sharding.mesh == sharding.mesh:
        return array
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(array, sharding)


@dataclasses.dataclass(frozen=True)
class _Twin:
    graph: Graph
    values: dict[Value, Value]  # by the original's
    refusals: dict[Equation, LeftAloneError]  # of the original's equations that have no twin

    @functools.cached_property
    def originals(self) -> dict[Value, Value]:
        """Of a value that is only resharded, the first."""
        return {twin: value for value, twin in reversed(self.values.items())}

    def site_for(self, site: Equation) -> Equation | None:
        """None if it vanished, as a cast that only moved its operand does."""
        if refusal := self.refusals.get(site):
            raise refusal
        operands = [self.values[value] for value in site.operands]
        results = [self.values[value] for value in site.results]
        last = results[-1].producer
        if site is site.results[-1].producer:
            return last if last and last.name == site.name and results != operands else None
        assert last is not None
        twin = Equation(last.traced, operands, results)  # of a site that is several equations
        twin.name = site.name
        return twin


_MESHES = weakref.WeakKeyDictionary[Graph, AbstractMesh | None]()
_TWINS = weakref.WeakKeyDictionary[Graph, _Twin]()


def _automatic(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def _meshes_of(*equations: core.JaxprEqn) -> list[AbstractMesh]:
    """Those of their arrays, and those that were current."""
    # A long program has few distinct types and contexts.
    avals = dict.fromkeys(atom.aval for one in equations for atom in (*one.invars, *one.outvars))
    meshes = [aval.sharding.mesh for aval in avals if isinstance(aval, ShapedArray)]
    for context in dict.fromkeys(equation.ctx for equation in equations):
        with context.manager:
            meshes.append(jax.sharding.get_abstract_mesh())
    return meshes


def _explicit_mesh_of(*equations: core.JaxprEqn) -> AbstractMesh | None:
    return next((mesh for mesh in _meshes_of(*equations) if mesh.explicit_axes), None)


def _check_types(equation: Equation) -> None:
    for aval in (value.aval for value in (*equation.operands, *equation.results)):
        if not isinstance(aval, ShapedArray):
            raise LeftAloneError("on Explicit axes, it has a value that is no array", equation)
        if aval.sharding.spec.reduced or aval.sharding.spec.unreduced:
            raise LeftAloneError("it has an array with reduced or unreduced axes", equation)


@dataclasses.dataclass(frozen=True)
class _Twins:
    """Makes them, by tracing each equation again."""

    mesh: AbstractMesh  # with Auto axes

    def of_type(self, aval: ShapedArray) -> ShapedArray:
        if not isinstance(aval, ShapedArray):
            return aval
        return aval.update(sharding=NamedSharding(self.mesh, jax.P()))

    def of_graph(self, graph: Graph) -> _Twin:
        values = dict[Value, Value]()
        equations = list[Equation]()
        refusals = dict[Equation, LeftAloneError]()

        def twin_of(value: Value) -> Value:
            if value not in values:
                values[value] = Value(self.of_type(value.aval), value.constant)
            return values[value]

        arguments = list(map(twin_of, graph.arguments))
        for equation in graph.equations:
            operands = list(map(twin_of, equation.operands))
            try:
                added = self._of_equation(equation, operands)
            except LeftAloneError as refusal:
                refusals[equation] = refusal
                added = self._opaque(equation, operands)
            equations += added.equations
            values.update(zip(equation.results, added.results, strict=True))
        results = list(map(twin_of, graph.results))
        for value, twin in values.items():
            if isinstance(value.aval, ShapedArray) and value.aval.sharding.mesh.explicit_axes:
                twin.explicit = value.aval
        return _Twin(Graph(arguments, equations, results), values, refusals)

    def _opaque(self, equation: Equation, operands: list[Value]) -> Graph:
        """It holds the place of an equation without a twin, under a name that no rule knows."""
        opaque = Equation(equation.traced, operands, [])
        opaque.name = "opaque"
        opaque.results = [Value(self.of_type(one.aval), None, opaque) for one in equation.results]
        return Graph(operands, [opaque], opaque.results)

    def _of_equation(self, equation: Equation, operands: list[Value]) -> Graph:
        _check_types(equation)
        with jax.sharding.use_abstract_mesh(self.mesh):
            apply = functools.partial(self._apply, equation)
            traced = jax.make_jaxpr(apply)(*(operand.aval for operand in operands))
        if any(aval.sharding.mesh.explicit_axes for aval in traced.out_avals):
            raise LeftAloneError("it puts an array on Explicit axes", equation)
        added = graphs.from_jaxpr(traced, lambda _: False, operands)
        for new in added.equations:
            new.traced = new.traced.replace(source_info=equation.traced.source_info)
        return added

    def of_jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        """Raises `LeftAloneError` unless all of its equations have twins."""
        constants = jaxprs.constants_of(jaxpr)
        if any(jax.typeof(constant).sharding.mesh.explicit_axes for constant in constants):
            raise LeftAloneError("it closes over an array on Explicit axes")
        twin = self.of_graph(graphs.from_jaxpr(jaxprs.opened(jaxpr), lambda _: False))
        for refusal in twin.refusals.values():
            raise refusal
        inner = jaxprs.without_constants(jaxpr)
        variables = [core.Var(value.aval) for value in twin.graph.arguments]
        count = len(inner.constvars)
        like: AnyJaxpr = inner.replace(
            constvars=variables[:count], invars=variables[count:], debug_info=inner.debug_info
        )
        if isinstance(jaxpr, core.ClosedJaxpr):
            like = core.ClosedJaxpr(jaxprs.without_constants(like), constants)
        return cast(Jaxpr, graphs.to_jaxpr(twin.graph, like))

    def _apply(self, equation: Equation, *operands: Array) -> list[Array]:
        traced = equation.traced
        if equation.name in _MOVES:  # XLA finds a layout between those of the site's ends.
            return list(operands)
        if equation.name in jaxprs.CUSTOM_CALLS and calls.can_be_wrapped(equation):
            body = self.of_jaxpr(calls.definition_of(equation))
            wrapped = custom_rules.with_rewritten_rules(equation, body, self._run, self._as_written)
            return wrapped(*operands)
        is_upgraded = "_prim" in traced.params
        if is_upgraded and equation.name == "checkpoint":
            body = self.of_jaxpr(jaxprs.closed_body_of(traced))
            return bodies.checkpoint_of(body, equation)(*operands)
        is_container = equation.name in _CONTAINERS
        has_program = bool(jaxprs.bodies_of(traced)) and not equation.name.startswith(_OF_SCALARS)
        if is_upgraded or (has_program and not is_container):
            return self._as_written(equation, operands)

        def with_twins(value: object) -> object:
            if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                return self.of_jaxpr(value)
            return tuple(map(with_twins, value)) if type(value) is tuple else value

        params = {
            name: None
            if name in flattening.PLACEMENTS
            else with_twins(value)
            if is_container
            else value
            for name, value in traced.params.items()
        }
        with traced.ctx.manager, jax.sharding.use_abstract_mesh(self.mesh):
            results = traced.primitive.bind(*operands, **traced.primitive.get_bind_params(params))
        return results if traced.primitive.multiple_results else [results]

    def _as_written(self, equation: Equation, operands: Sequence[Array]) -> list[Array]:
        def call(*operands: Array) -> list[Array]:
            return list(graphs.bind(equation, operands))

        if (mesh := _explicit_mesh_of(equation.traced)) is None:
            return call(*operands)
        specs = tuple(operand.aval.sharding.spec for operand in equation.operands)
        explicit = jax.sharding.explicit_axes(call, axes=mesh.explicit_axes, in_sharding=specs)
        with jax.sharding.use_abstract_mesh(self.mesh):
            if equation.name == "custom_vjp_call":  # A residual's twin would not fit the rule.
                return jax.checkpoint(explicit, prevent_cse=False)(*operands)
            return explicit(*operands)

    def _run(self, function: Callable[..., Result], *tangents: Array) -> Result:
        """A custom rule: its twin, or if it has none, itself."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*tangents)
        with contextlib.suppress(LeftAloneError):
            traced = self.of_jaxpr(traced)
        results = core.jaxpr_as_fun(traced)(*tangents)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)
