"""Whole training steps of two models: with our modules, in stock Flax, and in PyTorch."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxops.nnx
from benchmarks.workload import Call, Function, Workload, draw_ids, normal, torch_graph

TABLES = tuple(np.geomspace(1_000, 4_000_000, 26).round().astype(int).tolist())
WIDTH, BATCH, DENSE_FEATURES = 64, 8192, 13
BOTTOM = (DENSE_FEATURES, 512, 256, WIDTH)
PAIRS = np.triu_indices(len(TABLES) + 1, 1)
TOP = (WIDTH + len(PAIRS[0]), 512, 256, 1)
ALPHABET, HIDDEN, LAYERS, STEPS, SEQUENCES = 256, 256, 2, 256, 64


def _rngs() -> nnx.Rngs:
    return nnx.Rngs(jax.random.key(0, impl="rbg"))  # compiles sooner


def _layers(sizes: tuple[int, ...], linear: Function, relu: Any) -> list[Any]:
    return [one for pair in itertools.pairwise(sizes) for one in (linear(*pair), relu)][:-1]


def click_loss(bottom: Array, bags: Array, top: Function, labels: Array) -> Array:
    vectors = jnp.concatenate([bottom[:, None], bags], 1)
    products = jnp.einsum("bif,bjf->bij", vectors, vectors)[:, *PAIRS]
    logits = top(jnp.concatenate([bottom, products], 1))[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


class Dlrm(nnx.Module):
    def __init__(self, is_ours: bool) -> None:
        linear = partial(nnx.Linear, rngs=_rngs())
        self.bottom, self.top = (
            nnx.Sequential(*_layers(s, linear, nnx.relu)) for s in (BOTTOM, TOP)
        )
        options: Any = {
            "embedding_init": lambda _, shape, dtype: normal(shape) / 8,
            "rngs": _rngs(),
        }
        self.tables: Any = (
            jaxops.nnx.EmbeddingBagCollection(TABLES, WIDTH, mode="sum", sparse=True, **options)
            if is_ours
            else nnx.List([nnx.Embed(rows, WIDTH, **options) for rows in TABLES])
        )

    def __call__(self, dense: Array, ids: Array, labels: Array) -> Array:
        if isinstance(self.tables, nnx.List):
            bags = jnp.stack([table(ids[:, i]).sum(1) for i, table in enumerate(self.tables)], 1)
        else:
            bags = self.tables(ids)
        return click_loss(self.bottom(dense), bags, self.top, labels)


def _torch_dlrm(dense: Any, ids: Any, labels: Any) -> Callable[[], Any]:
    """Sparse gradients cannot be recorded in a CUDA graph."""
    import torch
    from torch import nn

    torch.backends.cuda.matmul.allow_tf32 = True
    with torch.device("cuda"):
        bottom, top = (nn.Sequential(*_layers(s, nn.Linear, nn.ReLU())) for s in (BOTTOM, TOP))
        tables = nn.ModuleList(nn.EmbeddingBag(n, WIDTH, mode="sum", sparse=True) for n in TABLES)
        first, second = map(torch.tensor, PAIRS)
    groups = [{"params": module.parameters()} for module in (bottom, top, tables)]
    optimizer, by_table = torch.optim.Adagrad(groups, 0.01), ids.transpose(0, 1).contiguous()

    def step() -> None:
        optimizer.zero_grad()
        x = bottom(dense)
        vectors = torch.stack(
            [x, *(table(own) for table, own in zip(tables, by_table, strict=True))], 1
        )
        products = (vectors @ vectors.mT)[:, first, second]
        logits = top(torch.cat([x, products], 1))[:, 0]
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    return step


class LanguageModel(nnx.Module):
    def __init__(self, is_ours: bool) -> None:
        rngs, init = _rngs(), nnx.initializers.lecun_normal()
        embed = nnx.Embed(ALPHABET, HIDDEN, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, ALPHABET, rngs=rngs)
        cell = partial(nnx.OptimizedLSTMCell, HIDDEN, HIDDEN, recurrent_kernel_init=init, rngs=rngs)
        cells = [cell() for _ in range(LAYERS)]
        self.embed = jaxops.nnx.Embed.from_flax(embed) if is_ours else embed
        self.lstm = (
            jaxops.nnx.LSTM.from_flax(cells)
            if is_ours
            else nnx.List([nnx.RNN(one, unroll=4, rngs=False) for one in cells])
        )

    def __call__(self, text: Array) -> Array:
        x = self.embed(text[:, :-1])
        if isinstance(self.lstm, nnx.List):
            for layer in self.lstm:
                x = layer(x, initial_carry=(jnp.zeros((len(x), HIDDEN)),) * 2)
        else:
            x, _ = self.lstm(x)
        return optax.softmax_cross_entropy_with_integer_labels(self.head(x), text[:, 1:]).mean()


def _torch_language_model(text: Any) -> Callable[[], Any]:
    import torch
    from torch import nn

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    embed, head = nn.Embedding(ALPHABET, HIDDEN), nn.Linear(HIDDEN, ALPHABET)
    model = nn.ModuleList([embed, lstm := nn.LSTM(HIDDEN, HIDDEN, LAYERS), head]).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=True)
    text = text.T.long().contiguous()

    def step() -> None:
        optimizer.zero_grad()
        logits = head(lstm(embed(text[:-1]))[0])
        nn.functional.cross_entropy(logits.flatten(0, 1), text[1:].ravel()).backward()
        optimizer.step()

    return torch_graph(step)


def nnx_contender(make: Function, tx: Any, is_ours: bool) -> tuple[Function, Any]:
    """A step as a pure function, so that NNX's work on the host is not timed, and its state."""

    def initial() -> Any:
        model = make(is_ours)
        optimizer = partial(jaxops.nnx.Optimizer, sparse=jaxops.sparse.adagrad(0.01))
        return nnx.split(
            (model, (optimizer if is_ours else nnx.Optimizer)(model, tx, wrt=nnx.Param))
        )

    graph, state = jax.jit(initial)()

    def step(carry: Any, *batch: Array) -> Any:
        model, optimizer = nnx.merge(graph, carry[0])
        value_and_grad: Any = jaxops.nnx.value_and_grad if is_ours else nnx.value_and_grad
        loss, gradients = value_and_grad(lambda model: model(*batch))(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    return step, (state, jnp.zeros(()))


def _training(make: Function, tx: Any, batch: list[Array], torch_step: Any) -> Call:
    (ours, our_state), (stock, stock_state) = (
        nnx_contender(make, tx, own) for own in (True, False)
    )
    return Call(
        [our_state, *batch],
        ours,
        [stock],
        torch_step,
        donates=True,
        xla_arguments=[stock_state, *batch],
        torch_arguments=batch,
        observe=lambda run: jnp.stack([run()[1].copy() for _ in range(2)]),  # the first losses
    )


def dlrm_batch() -> list[Array]:
    ids = np.stack([draw_ids(BATCH, rows, "zipf", seed) for seed, rows in enumerate(TABLES)], 1)
    labels = (normal((BATCH,), seed=1) > 0).astype(np.float32)
    return [normal((BATCH, DENSE_FEATURES)), jnp.asarray(ids[..., None]), labels]


def dlrm() -> Call:
    return _training(Dlrm, optax.adagrad(0.01), dlrm_batch(), _torch_dlrm)


def language_model() -> Call:
    text = draw_ids(SEQUENCES * (STEPS + 1), ALPHABET, "zipf").reshape(SEQUENCES, STEPS + 1)
    return _training(LanguageModel, optax.adam(1e-3), [jnp.asarray(text)], _torch_language_model)


def workloads() -> list[Workload]:
    row = partial(Workload, must=3, target="xla", section="training")
    return [
        row("T2", "DLRM, 26 tables of 1k to 4M x 64, batch 8,192, zipf", dlrm),
        row("T3", "2-layer LSTM language model, 256 x 64 x 256", language_model),
    ]
