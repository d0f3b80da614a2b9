"""Sparse steps without NNX: the DLRM beside its NNX twin, and a lookup in a `scan`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax import Array, lax

import jaxops.linen
from benchmarks import training
from benchmarks.training import BOTTOM, TABLES, TOP, WIDTH, click_loss
from benchmarks.workload import Call, Function, Workload, draw_ids, normal
from jaxops import sparse

_MARKS = {"tables": True, "bottom": False, "top": False}


class _Mlp(linen.Module):
    sizes: tuple[int, ...]

    @linen.compact
    def __call__(self, x: Array) -> Array:
        for i, size in enumerate(self.sizes[1:]):
            x = linen.Dense(size, name=f"{2 * i}")(linen.relu(x) if i else x)
        return x


class _Dlrm(linen.Module):
    @linen.compact
    def __call__(self, dense: Array, ids: Array, labels: Array) -> Array:
        bags = jaxops.linen.EmbeddingBagCollection(TABLES, WIDTH, mode="sum", name="tables")(ids)
        return click_loss(_Mlp(BOTTOM, name="bottom")(dense), bags, _Mlp(TOP, name="top"), labels)


def _in_linen(params: Any, *batch: Array) -> Any:
    return _Dlrm().apply({"params": params}, *batch)


def _in_plain_jax(params: Any, dense: Array, ids: Array, labels: Array) -> Array:
    def mlp(layers: Any, x: Array) -> Array:
        for i, layer in enumerate(layers.values()):
            x = (jax.nn.relu(x) if i else x) @ layer["kernel"] + layer["bias"]
        return x

    starts = np.cumsum([0, *TABLES[:-1]], dtype=np.int32)
    bags = params["tables"]["embedding"][str(WIDTH)][ids + starts[:, None]].sum(2)
    return click_loss(mlp(params["bottom"], dense), bags, partial(mlp, params["top"]), labels)


def _stepper(loss: Function, tables: Any) -> tuple[Function, Function]:
    optimizer: Any = sparse.combine(optax.adagrad(0.01), sparse.adagrad(0.01), tables)

    def step(carry: Any, *batch: Array) -> Any:
        value, gradients = sparse.value_and_grad(loss, tables)(carry[0], *batch)
        return *optimizer.step(*carry[:2], gradients), value

    return step, lambda params: (params, optimizer.init(params), jnp.zeros(()))


def _first_losses(run: Function) -> Array:
    return jnp.stack([run()[-1].copy() for _ in range(2)])


def dlrm(loss: Function) -> Call:
    twin, state = training.nnx_contender(training.Dlrm, optax.adagrad(0.01), is_ours=True)
    own = nnx.to_pure_dict(state[0][0])
    params = {
        name: {str(i): layer for i, layer in own[name]["layers"].items()}
        for name in ("bottom", "top")
    }
    (step, start), batch = _stepper(loss, _MARKS), training.dlrm_batch()
    arguments = [start(params | {"tables": own["tables"]}), *batch]
    return Call(
        arguments,
        step,
        [twin],
        None,
        donates=True,
        xla_arguments=[state, *batch],
        observe=_first_losses,
    )


def in_a_scan(rows: int, fewer: int) -> Call:
    def loss(params: Any, ids: Array) -> Array:
        def step(h: Array, own: Array) -> tuple[Array, None]:
            return jnp.tanh(h @ params["w"] + params["table"][own]), None

        return jnp.mean(lax.scan(step, jnp.zeros((ids.shape[1], 128)), ids)[0] ** 2)

    (step, start), table = _stepper(loss, {"table": True, "w": False}), normal((rows, 128))
    ids, w = (
        jnp.asarray(draw_ids(32 * 4096, fewer, "uniform").reshape(32, -1)),
        normal((128, 128), seed=1) / 16,
    )
    large, small = ([start({"table": own, "w": w}), ids] for own in (table, table[:fewer]))
    return Call(
        large, step, [partial(step)], None, donates=True, xla_arguments=small, observe=_first_losses
    )


def workloads() -> list[Workload]:
    row = partial(Workload, target="flat", section="training")
    return [
        row("T5", "T2: in Linen, and in NNX", partial(dlrm, _in_linen), 1.05),
        row(
            "T6",
            "T2: in plain JAX with `table[ids]`, and in NNX",
            partial(dlrm, _in_plain_jax),
            1.05,
        ),
        row(
            "T7",
            "32 x 4,096 ids in a `scan`: in a table of 4M x 128, and of 400k",
            partial(in_a_scan, 4_000_000, 400_000),
            1.3,
        ),
    ]
