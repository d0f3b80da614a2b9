"""The custom call of a loop kernel. The other end is src/ffi/loop.h."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import custom_call
from jaxops._src.primitives.loop.plan import Plan
from jaxops._src.primitives.loop.writing.memory import Pointer
from jaxops._src.primitives.loop.writing.numbers import is_key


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
    array = jnp.asarray(array, pointer.type.dtype).reshape(pointer.value.aval.shape)
    array = lax.transpose(array, pointer.order)
    return jax.random.key_data(array) if is_key(array.dtype) else array


def _type_of(pointer: Pointer) -> jax.ShapeDtypeStruct:
    if is_key(pointer.type.dtype):
        return jax.ShapeDtypeStruct((*pointer.type.shape, 2), np.uint32)
    return pointer.type


def _received(pointer: Pointer, array: Array) -> Array:
    dtype = pointer.value.aval.dtype
    if is_key(dtype):
        array = jax.random.wrap_key_data(array, impl="threefry2x32")
    if pointer.share_counts:
        array = lax.reduce_sum(array, range(len(pointer.share_counts))).astype(dtype)
    return lax.transpose(array, np.argsort(pointer.order).tolist())


def run_plan(plan: Plan, operands: Sequence[Array]) -> list[Array]:
    """The loop's results."""
    kernel = plan.kernel
    arguments = list(map(_passed, kernel.arguments, plan.program.before.run(operands)))
    results = launch(call_of(plan), arguments)
    return list(map(_received, kernel.results, results))
