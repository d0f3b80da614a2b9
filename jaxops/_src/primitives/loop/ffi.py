"""The custom call of a loop kernel. The other end is src/ffi/loop.h."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import custom_call
from jaxops._src.core.graph import Value
from jaxops._src.primitives.loop.plan import Plan
from jaxops._src.primitives.loop.reading.program import Program
from jaxops._src.primitives.loop.writing.memory import Pointer
from jaxops._src.primitives.loop.writing.numbers import is_key

# Adds up the devices' shares of a result.
AcrossShards = Callable[[Value, Array], Array]


class Call(NamedTuple):
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]


def call_of(plan: Plan) -> Call:
    return Call(
        plan.source,
        plan.blocks,
        plan.launch.threads,
        plan.shared_bytes,
        arguments=list(map(_type_of, plan.kernel.arguments)),
        results=list(map(_type_of, plan.kernel.results)),
    )


def launch(call: Call, arguments: Sequence[Array]) -> list[Array]:
    return custom_call.ffi_call(
        "jaxops_loop_kernel",
        arguments,
        call.results,
        source=call.source,
        blocks=np.int64(call.blocks),
        threads=np.int32(call.threads),
        shared_bytes=np.int32(call.shared_bytes),
    )


def _passed(pointer: Pointer, array: Array) -> Array:
    """XLA cancels the transposition with the one that gave the order."""
    array = lax.transpose(array, pointer.order)
    return jax.random.key_data(array) if is_key(array.dtype) else array


def _type_of(pointer: Pointer) -> jax.ShapeDtypeStruct:
    if is_key(pointer.type.dtype):
        return jax.ShapeDtypeStruct((*pointer.type.shape, 2), np.uint32)
    return pointer.type


def _received(pointer: Pointer, array: Array, across_shards: AcrossShards) -> Array:
    dtype = pointer.value.aval.dtype
    if is_key(dtype):
        array = jax.random.wrap_key_data(array, impl="threefry2x32")
    if pointer.share_counts:
        array = lax.reduce_sum(array, range(len(pointer.share_counts)))
        array = across_shards(pointer.value, array).astype(dtype)
    return lax.transpose(array, np.argsort(pointer.order).tolist())


def arguments_of(program: Program, operands: Sequence[Array]) -> list[Array]:
    """The kernel's, from the loop's operands."""
    pairs = zip(program.before.run(operands), program.kernel.arguments, strict=True)
    return [jnp.asarray(array, one.aval.dtype).reshape(one.aval.shape) for array, one in pairs]


def run_kernel(plan: Plan, arguments: Sequence[Array], across_shards: AcrossShards) -> list[Array]:
    kernel = plan.kernel
    results = launch(call_of(plan), list(map(_passed, kernel.arguments, arguments)))
    return [_received(*pair, across_shards) for pair in zip(kernel.results, results, strict=True)]


def run_plan(plan: Plan, operands: Sequence[Array]) -> list[Array]:
    """The loop's results, on one device."""
    return run_kernel(plan, arguments_of(plan.program, operands), lambda _, share: share)
