"""Compiler options that turn XLA's CUDA graphs on and off."""

import functools

import jax
import numpy as np

from jaxops._src.core import native

WITH_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}  # By default, short programs get none.
WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


def compile_for(function, arguments, *, graphs):
    options = WITH_GRAPHS if graphs else WITHOUT_GRAPHS
    return jax.jit(function, compiler_options=options).lower(*arguments).compile()


def is_recorded(function, arguments, *, graphs):
    """Whether a target like ours, which follows the function's calls, runs from a graph."""
    _register_probe()

    def probed(*arguments):
        results = function(*arguments)
        probe = jax.ffi.ffi_call("is_recorded", jax.ShapeDtypeStruct((), np.bool_))
        return results, probe(jax.tree.leaves(results)[-1])

    compiled = compile_for(probed, arguments, graphs=graphs)
    return any(compiled(*arguments)[1] for _ in range(3))  # XLA may warm up without the graph.


@functools.cache
def _register_probe():
    jax.ffi.register_ffi_target("is_recorded", native.cuda.module.probes.is_recorded, "CUDA")
