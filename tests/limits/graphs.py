"""Compiler options that turn XLA's CUDA graphs on and off."""

import jax
import numpy as np

from tests.limits.probes import probe

WITH_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}  # By default, short programs get none.
WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


def compile_for(function, arguments, *, graphs):
    options = WITH_GRAPHS if graphs else WITHOUT_GRAPHS
    return jax.jit(function, compiler_options=options).lower(*arguments).compile()


def is_recorded(function, arguments, *, graphs):
    """Whether a target like ours, which follows the function's calls, runs from a graph."""

    def probed(*arguments):
        results = function(*arguments)
        return results, probe("is_recorded", jax.tree.leaves(results)[-1], like=np.True_)

    compiled = compile_for(probed, arguments, graphs=graphs)
    return any(compiled(*arguments)[1] for _ in range(3))  # XLA may warm up without the graph.
