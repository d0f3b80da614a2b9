"""The targets of src/ffi/cuda_probes.cc, which see what Python cannot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import native


@functools.cache
def _register(name):
    jax.ffi.register_ffi_target(name, getattr(native.cuda.module.probes, name), "CUDA")


def probe(name, operand, *, like):
    _register(name)
    return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(like.shape, like.dtype))(operand)


def with_result_shifted(ffi_call, index, target, operands, results, aliases, /, **attributes):
    """The result is written at an odd address. It is zero if its neighbours were written too."""
    _register("shift_result")
    like = results[index]
    room = jax.ShapeDtypeStruct((like.size + 2,), like.dtype)
    numbers = {"zz_result": index, "zz_target": list(native.cuda.module.targets).index(target)}
    attributes |= {name: np.int64(number) for name, number in numbers.items()}
    *found, room = ffi_call("shift_result", operands, [*results, room], aliases, **attributes)
    is_intact = jnp.all(jnp.stack([room[0], room[-1]]).view(np.uint8) == 0xFF)
    found[index] = jnp.where(is_intact, room[1:-1], jnp.zeros_like(room[0])).reshape(like.shape)
    return found
