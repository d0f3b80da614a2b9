"""Two linear primitives that give an engine a fused backward pass and derivatives of every order.

Let an engine compute `y = f(x)`, with Jacobian `J`, and let the residuals `r` hold `x` and whatever
else its forward pass saves. The JVP of its forward primitive binds the first of

    tangent(r, dx)  = J dx
    backward(r, dy) = J^T dy

Both are linear in their second operand, and `<dy, J dx> = <J^T dy, dx>`, so each is the other's
transpose. Reverse mode therefore ends in `backward`, which can be a kernel.

Neither is linear in `r`. For the next order,

    d tangent(r, dx) = (dJ) dx + J d(dx)

and likewise for `backward`. JAX finds both terms by differentiating a plain form, which computes
the same from operations that it has rules for. If that form reads only `x` of the residuals, the
others need no tangents.

Two sums belong to `J^T` as the transposes of copies. An operand that is shared along a leading axis
gets the sum over that axis, and one that several shards hold gets the sum over those shards.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive, aval_of, push_forward
from jaxops._src.core.sharding import OnShards, Split, summed_axes

Residuals = TypeVar("Residuals")
Linear = TypeVar("Linear")
# A pytree like the engine's inputs, with None for those that are zero or not wanted. Its leaves are
# tangents, gradients or their shapes. The shapes are a keyword, so its nodes must be hashable.
Inputs = TypeVar("Inputs")
# One for each result of `tangent`. Only with `takes_symbolic_zeros` may some be None.
Cotangents = tuple[Array, ...]
# What a transpose rule yields: an undefined operand, and its cotangent.
Transposed = Iterator[tuple[Array | ad.UndefinedPrimal, Array]]


class Linearized(NamedTuple, Generic[Residuals, Linear]):
    """The operands of `tangent`, where `linear` is `Inputs`, or of `backward`: `Cotangents`."""

    residuals: Residuals
    linear: Linear


def shape_and_dtype(operand: Array | ShapeDtypeStruct | ad.UndefinedPrimal) -> ShapeDtypeStruct:
    aval = aval_of(operand)
    return ShapeDtypeStruct(aval.shape, aval.dtype)


def summed_to(array: Array, like: ShapeDtypeStruct) -> Array:
    """Sums over the axes along which `like` has size 1: the transpose of a broadcast."""
    if array.shape != like.shape:
        shared = [axis for axis, size in enumerate(like.shape) if size == 1]
        array = array.sum(shared, keepdims=True)
    return array.astype(like.dtype)


def _slots(tree: object) -> list[Any]:
    """The leaves, among them None and undefined primals, which JAX takes for empty nodes."""
    return jax.tree.leaves(tree, lambda node: node is None or ad.is_undefined_primal(node))


def undefined_shapes(tangents: Inputs, leading: tuple[int, ...] = ()) -> Inputs:
    """The shapes of the undefined primals, with `leading` for their first axes, and else None."""

    def shape(tangent: Array | ad.UndefinedPrimal) -> ShapeDtypeStruct | None:
        if not ad.is_undefined_primal(tangent):
            return None
        like = shape_and_dtype(tangent)
        return like.update(shape=(*leading, *like.shape[len(leading) :]))

    return jax.tree.map(shape, tangents, is_leaf=ad.is_undefined_primal)


def only_wanted(gradients: Inputs, wanted: Inputs) -> list[Array]:
    """The results of `backward`, from all gradients. XLA drops the work for the others."""
    pairs = zip(_slots(gradients), _slots(wanted), strict=True)
    return [gradient.astype(like.dtype) for gradient, like in pairs if like is not None]


def pull_back_linear(
    function: Callable[[Inputs], list[Array]], operands: Inputs, cotangents: Sequence[Array | None]
) -> Transposed:
    """Transposes a function that is linear in its undefined operands. None is a zero."""
    leaves, structure = jax.tree.flatten(operands, is_leaf=ad.is_undefined_primal)
    undefined = [leaf for leaf in leaves if ad.is_undefined_primal(leaf)]

    def linear(*values: Array) -> list[Array]:
        rest = iter(values)
        given = [next(rest) if ad.is_undefined_primal(leaf) else leaf for leaf in leaves]
        results = zip(function(jax.tree.unflatten(structure, given)), cotangents, strict=True)
        return [result for result, cotangent in results if cotangent is not None]

    transposed = jax.linear_transpose(linear, *(leaf.aval for leaf in undefined))
    return zip(undefined, transposed(jax.tree.leaves(list(cotangents))), strict=True)


class LinearPrimitive(Primitive, Generic[Residuals, Linear]):
    # (operands): the results, in a form that JAX can differentiate.
    plain: Callable[..., list[Array]]

    def compute(
        self, operands: Linearized[Residuals, Linear], *, native: bool, **params: Any
    ) -> list[Array]:
        return self.plain(operands, **params)

    def differentiable(
        self, operands: Linearized[Residuals, Linear], *, caller: Caller, **params: Any
    ) -> list[Array]:
        """What the JVP differentiates. Override it if that binds primitives, as `caller`."""
        return self.plain(operands, **params)

    def batch(
        self, operands: Linearized[Residuals, Linear], /, size: int, **params: Any
    ) -> list[Array]:
        return self(operands, **params)

    def jvp(
        self,
        operands: Linearized[Residuals, Linear],
        tangents: Linearized[Residuals, Linear],
        **params: Any,
    ) -> tuple[list[Array], list[Array]]:
        differentiable = functools.partial(self.differentiable, **params)
        return self(operands, **params), push_forward(differentiable, operands, tangents)


class Tangent(LinearPrimitive[Residuals, Inputs]):
    """`J dx`. A subclass gives `name`, `results` and `plain`."""

    backward: "Backward[Residuals, Inputs]"

    def leading_shape(self, operands: Linearized[Residuals, Inputs]) -> tuple[int, ...]:
        """Of the first axes, if `backward` gives a gradient for each index of them even where the
        input is shared."""
        return ()

    def transpose(
        self, operands: Linearized[Residuals, Inputs], *cotangents: Array, **params: Any
    ) -> Transposed:
        shapes = jax.tree.map(shape_and_dtype, operands, is_leaf=ad.is_undefined_primal)
        wanted = undefined_shapes(operands.linear, self.leading_shape(shapes))
        return self.backward.pull_back(operands, cotangents, wanted=wanted, **params)


class Backward(LinearPrimitive[Residuals, Cotangents], Generic[Residuals, Inputs]):
    """`J^T dy`. A subclass gives `name`, `plain` and, for its kernel, `compute`.

    It takes the keywords of `tangent`, and `wanted`: `Inputs` with the shape and the dtype of each
    gradient to give. The dtype is wider than the input's where the gradient is part of a sum.
    """

    def __init__(self, tangent: Tangent[Residuals, Inputs]) -> None:
        super().__init__()
        self.tangent = tangent
        tangent.backward = self

    def results(
        self, operands: Linearized[Residuals, Cotangents], *, wanted: Inputs, **params: Any
    ) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(wanted)

    def batch(
        self, operands: Linearized[Residuals, Cotangents], /, size: int, **params: Any
    ) -> list[Array]:
        wanted = jax.tree.map(lambda one: one.update(shape=(size, *one.shape)), params["wanted"])
        return self(operands, **params | {"wanted": wanted})

    def pull_back(
        self,
        operands: Linearized[Residuals, Inputs],
        cotangents: Cotangents,
        *,
        wanted: Inputs,
        **params: Any,
    ) -> Transposed:
        """The transpose of `tangent` on these operands, by this primitive."""
        results = self(Linearized(operands.residuals, cotangents), wanted=wanted, **params)
        gradients = jax.tree.unflatten(jax.tree.structure(wanted), results)
        for tangent, gradient in zip(_slots(operands.linear), _slots(gradients), strict=True):
            if ad.is_undefined_primal(tangent):
                yield tangent, summed_to(gradient, shape_and_dtype(tangent))

    def transpose(
        self,
        operands: Linearized[Residuals, Cotangents],
        *tangents: Array,
        wanted: Inputs,
        **params: Any,
    ) -> Transposed:
        inputs = jax.tree.unflatten(jax.tree.structure(wanted), tangents)
        results = self.tangent(Linearized(operands.residuals, inputs), **params)
        for cotangent, result in zip(operands.linear, results, strict=True):
            if ad.is_undefined_primal(cotangent):
                yield cotangent, summed_to(result, shape_and_dtype(cotangent))

    def specs(
        self,
        operands: Linearized[Residuals, Cotangents],
        split: Split,
        *,
        wanted: Inputs,
        **params: Any,
    ) -> tuple[Linearized[Residuals, Cotangents], Inputs]:
        """`operands` and `wanted`, with specs for leaves. By default all axes are the batch's."""
        return jax.tree.map(lambda array: split.spec(array.shape), (operands, wanted))

    def on_shards(
        self,
        operands: Linearized[Residuals, Cotangents],
        split: Split,
        *,
        wanted: Inputs,
        **params: Any,
    ) -> OnShards:
        """A shard's part of a sum stays wide, so that the whole is rounded once."""
        operand_specs, gradient_specs = self.specs(operands, split, wanted=wanted, **params)

        def part_of(whole: ShapeDtypeStruct, spec: jax.P) -> ShapeDtypeStruct:
            is_summed = bool(summed_axes(operand_specs, spec))
            dtype = accumulation_dtype(whole.dtype) if is_summed else whole.dtype
            return ShapeDtypeStruct(split.local_shape(whole.shape, spec), dtype)

        def whole_from(part: Array, whole: ShapeDtypeStruct, spec: jax.P) -> Array:
            return lax.psum(part, summed_axes(operand_specs, spec)).astype(whole.dtype)

        def on_one_shard(shard: Linearized[Residuals, Cotangents]) -> list[Array]:
            parts = self(shard, wanted=jax.tree.map(part_of, wanted, gradient_specs), **params)
            return list(map(whole_from, parts, jax.tree.leaves(wanted), result_specs))

        result_specs = jax.tree.leaves(gradient_specs)
        return OnShards(on_one_shard, operand_specs, result_specs)
