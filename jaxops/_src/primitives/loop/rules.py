"""The primitives that hold a loop until it is lowered.

Each rule applies JAX's own to the loop, and holds the result again. So a kernel is written only
from loops that JAX's transformations gave, and the compiler has no derivatives of its own.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.core import ShapedArray, Trace
from jax.extend import core
from jax.interpreters import ad, partial_eval
from jax.tree_util import PyTreeDef

from jaxops._src.core import held_functions
from jaxops._src.core.derivatives import pull_back_linear
from jaxops._src.core.graph import Graph, Value, from_jaxpr
from jaxops._src.core.held_functions import Function
from jaxops._src.core.primitive import Caller, Primitive, with_moving
from jaxops._src.primitives.loop.held import HeldLoop, pruned, traced
from jaxops._src.primitives.loop.linearization import linearized
from jaxops._src.primitives.loop.recomputation import find_fusion

WHY_NOT_ON_CPU = "loop kernels are for CUDA; on a CPU, a step costs XLA no launch"


class _Axis(Protocol):
    size: int
    spmd_name: object
    explicit_mesh_axis: object


class _WholeLoop(Primitive):
    """Partial evaluation leaves this one whole: it is a forward pass, or linear."""

    name = "jaxops_loop_kernel"

    def __init__(self) -> None:
        super().__init__()
        partial_eval.dce_rules[self.primitive] = _prune
        # JAX expands its upgraded calls before lowering, and asks each primitive to do so too.
        self.primitive.to_lojax = self._expanded  # type: ignore[method-assign]

    def hold(self, function: Function, operands: Sequence[Array], caller: Caller) -> list[Array]:
        loop = HeldLoop(traced(function, list(map(jax.typeof, operands))))
        return self.bind(loop, operands, caller)

    def bind(self, loop: HeldLoop, operands: Sequence[Array], caller: Caller) -> list[Array]:
        if not loop.loops:
            return loop.as_written(*operands)
        return self.primitive.bind(*operands, tree=_tree(len(operands)), caller=caller, loop=loop)

    def needs_compiler(self, **params: Any) -> bool:
        return True

    def why_none_on(self, platform: str, operands: object, **params: Any) -> str | None:
        if platform != "cuda":
            return WHY_NOT_ON_CPU
        refusal = params["loop"].refusal
        return refusal and str(refusal)

    def compute(self, operands: Sequence[Array], *, native: bool, loop: HeldLoop) -> list[Array]:
        return loop.on_kernels(*operands) if native else loop.as_written(*operands)

    @property
    def has_shards(self) -> bool:
        return True

    def why_xla_on_shards(
        self, platform: str, operands: object, caller: Caller, params: dict[str, Any], devices: int
    ) -> str | None:
        return self.why_xla(platform, operands, caller, params)  # Its plans are one shard's.

    def on_auto_axes(
        self,
        fallback: object,
        devices: Sequence[jax.Device],
        operands: Sequence[Array],
        **params: Any,
    ) -> list[Array]:
        """Each of its loops is divided by itself, and has itself for a fallback."""
        return params["loop"].on_auto_axes(operands, devices)

    def _expanded(self, *operands: Array, **params: Any) -> list[Array]:
        return self.primitive.bind(*operands, **params)

    def _abstract_eval(self, *avals: ShapedArray, **params: Any) -> list[ShapedArray]:
        return list(params["loop"].jaxpr.out_avals)

    def _batch(  # type: ignore[override]
        self,
        axis: _Axis,
        operands: Sequence[Array],
        dims: Sequence[int | None],
        *,
        tree: PyTreeDef,
        caller: Caller,
        loop: HeldLoop,
    ) -> tuple[list[Array], list[int | None]]:
        if all(dim is None for dim in dims):
            return self.bind(loop, operands, caller), [None] * len(loop.jaxpr.out_avals)
        function = jax.vmap(loop.as_written, tuple(dims), axis_size=axis.size)
        types = list(map(jax.typeof, operands))
        if not isinstance(axis.size, int) or axis.spmd_name or axis.explicit_mesh_axis:
            return function(*operands), [0] * len(loop.jaxpr.out_avals)
        graph = from_jaxpr(jax.make_jaxpr(function)(*types), lambda _: False)
        results, result_dims = zip(*map(_as_the_rule_gave_it, graph.results), strict=True)
        graph = Graph(graph.arguments, graph.equations, list(results))
        return self.hold(lambda *arrays: graph.run(arrays), operands, caller), list(result_dims)

    def _jvp(  # type: ignore[override]
        self,
        primals: Sequence[Array],
        tangents: Sequence[Array],
        *,
        tree: PyTreeDef,
        caller: Caller,
        loop: HeldLoop,
    ) -> tuple[list[Array], list[Array | ad.Zero]]:
        moving = list(map(held_functions.is_nonzero, tangents))
        reached = held_functions.results_with_tangents(loop.as_written, primals, moving)
        operands = [*primals, *itertools.compress(tangents, moving)]

        def pushed(*arrays: Array) -> list[Array]:
            restricted, points = with_moving(loop.as_written, arrays[: len(moving)], moving)
            results, changes = jax.jvp(restricted, points, list(arrays[len(moving) :]))
            return [*results, *itertools.compress(changes, reached)]

        hold = functools.partial(_whole.hold, caller=caller)
        jvp = HeldLoop(
            traced(pushed, list(map(jax.typeof, operands))),
            linearized=functools.partial(linearized, loop, moving, reached, hold),
        )
        both = _divisible.bind(jvp, operands, caller)
        found = iter(both[len(reached) :])
        zeros = (ad.Zero(aval.to_tangent_aval()) for aval in loop.jaxpr.out_avals)
        pairs = zip(reached, zeros, strict=True)
        return both[: len(reached)], [next(found) if flag else zero for flag, zero in pairs]

    def _transpose(  # type: ignore[override]
        self,
        cotangents: Sequence[Array],
        *operands: Array,
        tree: PyTreeDef,
        caller: Caller,
        loop: HeldLoop,
    ) -> list[Array | None]:
        given = [None if isinstance(one, ad.Zero) else one for one in cotangents]
        known = [None if ad.is_undefined_primal(one) else one for one in operands]
        arrays, structure = jax.tree.flatten((known, given))

        def transposed(*arrays: Array) -> list[Array]:
            known, given = jax.tree.unflatten(structure, arrays)
            pairs = zip(operands, known, strict=True)
            mixed = [operand if array is None else array for operand, array in pairs]
            pulled = pull_back_linear(lambda inputs: loop.as_written(*inputs), mixed, given)
            return [cotangent for _, cotangent in pulled]

        graph = from_jaxpr(traced(transposed, list(map(jax.typeof, arrays))), lambda _: False)
        fusion = find_fusion(graph)
        run = functools.partial(fusion.run, graph) if fusion else graph.run
        found = iter(_divisible.hold(lambda *arrays: run(arrays), arrays, caller))
        return [next(found) if array is None else None for array in known]


class _DivisibleLoop(_WholeLoop):
    """Partial evaluation may find some of its operands known, and others not."""

    name = "jaxops_divisible_loop_kernel"

    def __init__(self) -> None:
        super().__init__()
        partial_eval.custom_partial_eval_rules[self.primitive] = _divide
        partial_eval.partial_eval_jaxpr_custom_rules[self.primitive] = _divide_in_checkpoint


def _tree(count: int) -> PyTreeDef:
    return jax.tree.structure([0] * count)


def _as_the_rule_gave_it(value: Value) -> tuple[Value, int | None]:
    """A result and its mapped axis as JAX's own rule gave them, before `vmap` put that first."""
    producer = value.producer
    if producer and producer.name == "transpose":
        mapped, *others = producer.params["permutation"]
        if others == sorted(others):
            return producer.operands[0], int(mapped)
    if producer and producer.name == "broadcast_in_dim":
        (source,) = producer.operands
        is_leading = producer.params["broadcast_dimensions"] == tuple(range(1, value.aval.ndim))
        if is_leading and source.aval.shape == value.aval.shape[1:]:
            return source, None
    return value, 0


def _divided(loop: HeldLoop, caller: Caller, unknown: Sequence[bool]) -> Function:
    """The same function, in terms that JAX's partial evaluation divides by itself."""
    if not any(unknown):
        return lambda *operands: _whole.bind(loop, operands, caller)
    return loop.linearized or loop.as_written


def _divide(
    trace: Trace, *tracers: Array, tree: PyTreeDef, caller: Caller, loop: HeldLoop
) -> Sequence[Array]:
    unknown = [isinstance(one, partial_eval.JaxprTracer) and not one.is_known() for one in tracers]
    with core.set_current_trace(trace):
        return _divided(loop, caller, unknown)(*tracers)


def _divide_in_checkpoint(
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    is_kept: Sequence[bool],
    equation: core.JaxprEqn,
) -> tuple[Any, ...]:
    function = _divided(equation.params["loop"], equation.params["caller"], unknown)
    return held_functions.split_as(function, policy, unknown, is_kept, equation)


def _prune(is_used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    equation = rest[-1]  # JAX's versions differ in what comes before it.
    if all(is_used) or not any(is_used):
        return [any(is_used)] * len(equation.invars), equation if any(is_used) else None
    loop = equation.params["loop"]
    with equation.ctx.manager:
        jaxpr, is_read = pruned(loop.jaxpr, is_used, keeps_operands=loop.linearized is not None)

    def used_results(*operands: Array) -> list[Array]:
        return list(itertools.compress(loop.linearized(*operands), is_used))

    smaller = HeldLoop(jaxpr, loop.linearized and used_results)
    return is_read, equation.replace(
        invars=list(itertools.compress(equation.invars, is_read)),
        outvars=list(itertools.compress(equation.outvars, is_used)),
        params=equation.params | {"loop": smaller, "tree": _tree(sum(is_read))},
    )


_whole = _WholeLoop()
_divisible = _DivisibleLoop()
run_held = _divisible.bind
