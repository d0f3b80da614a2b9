"""Compiler options that turn XLA's CUDA graphs on and off."""

import jax

WITH_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}  # By default, short programs get none.
WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


def compile_for(function, arguments, *, graphs):
    options = WITH_GRAPHS if graphs else WITHOUT_GRAPHS
    return jax.jit(function, compiler_options=options).lower(*arguments).compile()
