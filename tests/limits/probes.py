"""The targets of src/ffi/cuda_probes.cc, which see what Python cannot."""

import functools

import jax

from jaxops._src.core import native


@functools.cache
def _register(name):
    jax.ffi.register_ffi_target(name, getattr(native.cuda.module.probes, name), "CUDA")


def probe(name, operand, *, like):
    _register(name)
    return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(like.shape, like.dtype))(operand)
