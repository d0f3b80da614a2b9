"""What every primitive shares.

A primitive takes one pytree of operands and returns a list of arrays. Its rules see that pytree,
with abstract values, tangents or undefined primals for leaves.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jaxops._src.core import auto_axes, custom_call, native
from jaxops._src.core.dtypes import has_x64
from jaxops._src.core.native import Implementation
from jaxops._src.core.sharding import NO_MESH, OnShards, Split, on_each_shard


@dataclasses.dataclass(frozen=True)
class Caller:
    """The public function that bound a primitive, and the implementation it was asked for."""

    op: str
    implementation: Implementation
    split: Split | None = None  # on a mesh with explicit axes
    # The call was planned for CUDA on a machine without a GPU. It lowers for CUDA as if the kernels
    # were installed, and for other platforms as if no implementation had been asked for.
    assumes_gpu: bool = False

    def resplit(self, **changes: Any) -> "Caller":
        split = self.split and dataclasses.replace(self.split, **changes)
        return dataclasses.replace(self, split=split)


def vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Gives all operands the same varying axes, as `shard_map` expects of any operation.

    The transpose of that cast is the `psum` that a replicated operand's gradient needs.
    """
    varying = [jax.typeof(array).mat.varying for array in arrays]
    everywhere = frozenset().union(*varying)
    return [
        array if axes == everywhere else lax.pcast(array, tuple(everywhere - axes), to="varying")
        for array, axes in zip(arrays, varying, strict=True)
    ]


def varying_as(aval: ShapedArray, array: Array) -> Array:
    """In `shard_map`, a type also says along which axes a value varies."""
    more = aval.mat.varying - jax.typeof(array).mat.varying
    return lax.pcast(array, tuple(more), to="varying")


def _is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA may split this call among devices. It would gather a custom call's operands."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return any(size > 1 for axis, size in sizes if axis not in context.manual_axes)
    return context.num_devices > 1


PRIMITIVES: dict[Any, "Primitive"] = {}


class Primitive:
    """Subclasses give the rules. All but `dtype` also receive the call's keywords."""

    name: str
    why_plain: str | None = None  # if `compute` is plain JAX even where it is told to be native
    # (operands): the results' shapes and dtypes.
    results: Callable[..., list[jax.ShapeDtypeStruct]]
    # (operands, native=): the lowering, as JAX code. For static shapes it may use 64-bit types.
    compute: Callable[..., list[Array]]
    # (operands, size): operands have a new first axis, of `size` or 1. Results get one of `size`.
    batch: Callable[..., list[Array]]
    # (operands, tangents), where a zero tangent is None: the results, and the first ones' tangents.
    jvp: Callable[..., tuple[list[Array], list[Array]]]
    # (operands, each result's cotangent): yields (undefined operand, its cotangent).
    transpose: Callable[..., Iterable[tuple[Any, Array]]]
    # Whether `transpose` gets None for a cotangent that is known to be zero, or else zeros.
    takes_symbolic_zeros = False
    # Without the next two, a call on a mesh is left to XLA as `compute` has it.
    # (operands, split): how to bind the primitive on each shard. It reads only the operands' types.
    on_shards: Callable[..., OnShards] | None = None
    # (operands), where that cannot be done: the XLA form, rearranged so that XLA can divide it.
    compute_partitioned: Callable[..., list[Array]] | None = None
    # Whether the XLA form is made of other primitives, whose kernels may divide in more ways.
    binds_primitives = False

    def dtype(self, operands: Any) -> np.dtype | None:
        """The dtype that decides whether there is a native kernel."""
        return None

    def why_no_kernel(self, operands: Any, **params: Any) -> str | None:
        """Any reason besides the platform and the dtype."""
        return None

    def why_none_on(self, platform: str, operands: Any, **params: Any) -> str | None:
        """Any reason that depends on the platform or the devices at hand."""
        return None

    def needs_compiler(self, **params: Any) -> bool:
        return False

    def needs_clusters(self, **params: Any) -> bool:
        return False

    def why_slower(self, operands: Any, platform: str, **params: Any) -> str | None:
        """Why the native kernel is slower than the XLA form, if it is."""
        return None

    def always_gathers(self, operands: Any, **params: Any) -> bool:
        """Whether on a mesh the XLA form gathers the entries too, as a sort must."""
        return False

    def settled(self, operands: Any) -> Any:
        """The operands without what only derivatives need, as `compute` takes them."""
        return operands

    def __init__(self) -> None:
        self.primitive = primitive = jax.extend.core.Primitive(self.name)
        PRIMITIVES[primitive] = self
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose

    def __call__(self, operands: Any, *, caller: Caller, **params: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return self.primitive.bind(*vary_together(leaves), tree=tree, caller=caller, **params)

    def _abstract_eval(self, *avals: Any, tree: Any, caller: Caller, **params: Any) -> list[Any]:
        # The first operand has the mesh and the varying axes, which all operands share.
        whole = avals[0].sharding.update(spec=jax.P())
        return [
            avals[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=whole)
            for result in self.results(tree.unflatten(avals), **params)
        ]

    def _lower(
        self,
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *values: Any,
        tree: Any,
        caller: Caller,
        **params: Any,
    ) -> Any:
        is_partitioned = _is_partitioned(ctx)
        target = platform or "/".join(ctx.platforms or ctx.module_context.platforms)
        types = tree.unflatten(ctx.avals_in)
        compute: Callable[..., list[Array]]
        if is_partitioned and self.runs_on_shards(caller):
            compute = functools.partial(self._on_explicit_axes, caller=caller)
        else:
            for_export = ctx.module_context.lowering_parameters.for_export
            reason = self.why_xla(
                target, types, caller, params, is_partitioned=is_partitioned, for_export=for_export
            )
            compute = functools.partial(self.compute, native=not reason)
            if is_partitioned and (reason or self.binds_primitives):
                compute = self.compute_partitioned or functools.partial(self.compute, native=False)
            devices = auto_axes.devices_for(ctx) if is_partitioned else []
            if devices and self._may_gain_on_auto_axes(target, types, caller, params, len(devices)):
                ctx = auto_axes.with_devices(ctx, devices)
                compute = functools.partial(self.on_auto_axes, compute, devices, caller=caller)
        lower = mlir.lower_fun(
            lambda *leaves: compute(self.settled(tree.unflatten(leaves)), **params),
            multiple_results=True,
        )
        # Row numbers may need 64 bits even where the user's arrays cannot have them.
        # Symbolic sizes have the width that the rest of the program gave them.
        is_symbolic = bool(ctx.module_context.shape_poly_state.dim_vars)
        with (
            jax.enable_x64(has_x64() or not is_symbolic),
            custom_call.lowering(caller.op, platform),
        ):
            return lower(ctx, *values)

    @property
    def has_shards(self) -> bool:
        """Whether its kernel can run on each shard of Auto axes."""
        return self.on_shards is not None

    def runs_on_shards(self, caller: Caller) -> bool:
        return bool(self.on_shards and caller.split and caller.split.is_complete())

    def _divisible(self, operands: Any, caller: Caller, params: dict[str, Any]) -> auto_axes.Call:
        """`operands` are arrays or their types."""
        assert self.on_shards is not None
        types = jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, array.dtype), operands)
        whole = dataclasses.replace(caller, split=None)
        on_shards = functools.partial(self.on_shards, types, caller=whole, **params)
        results = self.results(types, **params)
        return auto_axes.Call(types, results, on_shards, self.always_gathers(types, **params))

    def _on_explicit_axes(self, operands: Any, *, caller: Caller, **params: Any) -> list[Array]:
        assert caller.split is not None
        plan = self._divisible(operands, caller, params).on_shards(caller.split)
        return on_each_shard(plan, operands, caller.split)

    def on_auto_axes(
        self,
        fallback: Callable[..., list[Array]],
        devices: Sequence[jax.Device],
        operands: Any,
        *,
        caller: Caller,
        **params: Any,
    ) -> list[Array]:
        call = self._divisible(operands, caller, params)
        return auto_axes.run(call, operands, fallback(operands, **params), devices)

    def _may_gain_on_auto_axes(
        self, platform: str, operands: Any, caller: Caller, params: dict[str, Any], devices: int
    ) -> bool:
        """Whether a kernel would run on the largest shard that there can be, or on the smallest."""
        if not self.has_shards or self.why_plain:
            return False
        return not (
            self.why_xla(platform, operands, caller, params)
            and self.why_xla_on_shards(platform, operands, caller, params, devices)
        )

    def why_xla_on_shards(
        self, platform: str, operands: Any, caller: Caller, params: dict[str, Any], devices: int
    ) -> str | None:
        """None if a shard runs a kernel. On Auto axes, it takes the batch to be divided by all."""
        call = self._divisible(operands, caller, params)
        split = caller.split if self.runs_on_shards(caller) else call.assumed_split(devices)
        assert split is not None
        plan = call.on_shards(split)
        shard = jax.tree.map(
            lambda whole, spec: whole.update(shape=split.local_shape(whole.shape, spec)),
            call.operands,
            plan.specs,
        )
        with jax.sharding.use_abstract_mesh(NO_MESH):
            traced = jax.make_jaxpr(plan.function, axis_env=list(split.mesh.shape.items()))(shard)
        reasons = [
            PRIMITIVES[equation.primitive].why_xla(platform, *arguments_of(equation))
            for equation in traced.eqns
            if equation.primitive in PRIMITIVES
        ]
        if None in reasons:
            return None
        return next(iter(reasons), "its entries are divided, and XLA combines them without a sort")

    def why_xla(
        self,
        platform: str,
        operands: Any,
        caller: Caller,
        params: dict[str, Any],
        *,
        is_partitioned: bool = False,
        for_export: bool = False,
    ) -> str | None:
        """None for a call that takes the native kernel."""
        if caller.implementation == "xla":
            return "implementation is 'xla'"
        no_kernel = (
            native.why_no_kernel(platform, self.dtype(operands))
            or self.why_no_kernel(operands, **params)
            or self.why_none_on(platform, operands, **params)
        )
        reason = no_kernel
        if not reason and not (caller.assumes_gpu and platform == "cuda"):
            reason = native.problem_on(platform, compiles=self.needs_compiler(**params))
        if caller.implementation == "native" and (platform == "cuda" or not caller.assumes_gpu):
            if reason:
                raise ValueError(
                    f"{caller.op}: implementation='native' is not available: {reason}. "
                    "Pass implementation=None to fall back to the XLA form."
                )
            return None
        if reason:
            if not no_kernel:  # Even if this call loses nothing, so that a small trial shows it.
                native.warn_of_fallback(platform, reason)
            return reason
        if is_partitioned:
            return "XLA cannot divide this kernel over the mesh's Auto axes"
        if for_export and (platform == "cpu" or self.needs_clusters(**params)):
            return "an export runs on every GPU, and on a CPU without jaxops"
        return self.why_slower(operands, platform, **params)

    def _batch(
        self, axis: Any, leaves: Any, dims: Any, *, tree: Any, **params: Any
    ) -> tuple[list[Array], list[int | None]]:
        if all(dim is None for dim in dims):
            results = self(tree.unflatten(leaves), **params)
            return results, [None] * len(results)
        leaves = [
            lax.expand_dims(leaf, [0])
            if dim is None
            else batching.bdim_at_front(leaf, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for leaf, dim in zip(leaves, dims, strict=True)
        ]
        if split := params["caller"].split:
            with jax.sharding.use_abstract_mesh(split.mesh):  # in which the axis is still explicit
                batch = (axis.explicit_mesh_axis or (), *split.batch)
            params["caller"] = params["caller"].resplit(batch=batch)
        results = self.batch(tree.unflatten(leaves), axis.size, **params)
        return results, [0] * len(results)

    def _jvp(self, primals: Any, tangents: Any, *, tree: Any, **params: Any) -> Any:
        nonzero = [
            None if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0 else tangent
            for tangent in tangents
        ]
        operands = tree.unflatten(primals)
        derivatives: list[Any] = []
        if all(tangent is None for tangent in nonzero):
            results = self(operands, **params)
        else:
            results, derivatives = self.jvp(operands, tree.unflatten(nonzero), **params)
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, derivatives + zeros[len(derivatives) :]

    def _transpose(self, cotangents: Any, *leaves: Any, tree: Any, **params: Any) -> list[Any]:
        if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
            return [None] * len(leaves)
        if self.takes_symbolic_zeros:
            cotangents = [None if isinstance(one, ad.Zero) else one for one in cotangents]
        else:
            cotangents = map(ad.instantiate_zeros, cotangents)
        pairs = self.transpose(tree.unflatten(leaves), *cotangents, **params)
        found = {id(leaf): cotangent for leaf, cotangent in pairs}
        return [found.get(id(leaf)) for leaf in leaves]


def arguments_of(equation: JaxprEqn) -> tuple[Any, Caller, dict[str, Any]]:
    """The operands' types, the caller and the keywords of one of our primitives."""
    params = dict(equation.params)
    operands = params.pop("tree").unflatten([operand.aval for operand in equation.invars])
    return operands, params.pop("caller"), params


def register_dce_rule(
    primitive: Primitive, prune: Callable[[JaxprEqn, list[bool]], JaxprEqn]
) -> None:
    """Lets JAX drop unused results of a call, which XLA cannot do for a custom call.

    `prune(equation, used)` gives the equation to run instead, when only some results are used.
    """

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        equation = rest[-1]  # JAX's versions differ in what comes before it.
        if not any(used):
            return [False] * len(equation.invars), None
        pruned = equation if all(used) else prune(equation, used)
        kept = {id(operand) for operand in pruned.invars}  # A literal cannot be hashed.
        return [id(operand) in kept for operand in equation.invars], pruned

    partial_eval.dce_rules[primitive.primitive] = rule


def push_forward(function: Callable[[Any], Any], point: Any, tangents: Any) -> Any:
    """The JVP of `function`, where `tangents` has None for zeros, in place of arrays."""
    structure: Any
    leaves, structure = jax.tree.flatten(point)
    pairs = zip(leaves, structure.flatten_up_to(tangents), strict=True)
    moving = {i: pair for i, pair in enumerate(pairs) if pair[1] is not None}

    def restricted(*values: Array) -> Any:
        moved = dict(zip(moving, values, strict=True))
        return function(structure.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(restricted, [p for p, _ in moving.values()], [t for _, t in moving.values()])[1]


def with_moving(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], moving: Sequence[bool]
) -> tuple[Callable[..., Sequence[Array]], list[Array]]:
    """`function` of only those operands that are `moving`, and those operands."""

    def restricted(*values: Array) -> Sequence[Array]:
        rest = iter(values)
        pairs = zip(operands, moving, strict=True)
        return function(*(next(rest) if moves else operand for operand, moves in pairs))

    return restricted, list(itertools.compress(operands, moving))


def aval_of(operand: Any) -> Any:
    """Also of the undefined primals that a transpose rule sees."""
    return operand.aval if ad.is_undefined_primal(operand) else operand


def shape_of(operand: Any) -> tuple[int, ...]:
    return aval_of(operand).shape
