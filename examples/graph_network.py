"""A graph attention network: which standard-library package does a function come from?

A node is a function, known only by the words of its name. An edge joins it to each function whose
name it mentions. Names are matched across all packages, so the edges are made without the labels.
The edges are grouped once, on the host, and `gather_attention` weighs each node's neighbours.
"""

import argparse
import ast
import collections
import re
import sysconfig
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxops
import jaxops.nnx

PACKAGES = (
    *("asyncio", "collections", "concurrent", "email", "http", "importlib"),
    *("logging", "multiprocessing", "unittest", "urllib", "wsgiref", "xml"),
)
BUCKETS, HEADS, WIDTH, DROPOUT, RATE = 2**12, 4, 16, 0.5, 0.01
MOST_NAMESAKES = 4  # A name that more functions have, such as `close`, makes no edges.

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Graph(NamedTuple):
    words: jaxops.Bags
    sources: jaxops.Groups
    targets: jaxops.Groups


class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.message = nnx.LinearGeneral(HEADS * WIDTH, (HEADS, WIDTH), rngs=rngs)
        self.as_source = nnx.Linear(HEADS * WIDTH, HEADS, rngs=rngs)
        self.as_target = nnx.Linear(HEADS * WIDTH, HEADS, rngs=rngs)

    def __call__(self, x: Array, sources: jaxops.Groups, targets: jaxops.Groups) -> Array:
        logits = nnx.leaky_relu(
            jaxops.index_select(self.as_source(x), sources)
            + jaxops.index_select(self.as_target(x), targets)
        )
        heads = jaxops.gather_attention(None, None, self.message(x), sources, targets, bias=logits)
        return nnx.elu(heads.reshape(x.shape))


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = jaxops.nnx.EmbeddingBag(BUCKETS, HEADS * WIDTH, rngs=rngs)
        self.layers = nnx.List([Attention(rngs), Attention(rngs)])
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)
        self.head = nnx.Linear(HEADS * WIDTH, len(PACKAGES), rngs=rngs)

    def __call__(self, graph: Graph, *, training: bool) -> Array:
        x = self.dropout(self.words(graph.words), deterministic=not training)
        for layer in self.layers:
            x = layer(x, graph.sources, graph.targets)
        return self.head(x)


def functions_in(package: str) -> Iterator[Function]:
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        if "test" in path.parts[-3:]:
            continue
        for node in ast.parse(path.read_bytes()).body:
            members = node.body if isinstance(node, ast.ClassDef) else [node]
            yield from (member for member in members if isinstance(member, Function))


def hashed_words(name: str) -> list[int]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return [zlib.crc32(word.lower().encode()) % BUCKETS for word in words]


def mentions(functions: list[Function]) -> Iterator[tuple[int, int]]:
    by_name = collections.defaultdict(list)
    for i, function in enumerate(functions):
        by_name[function.name].append(i)
    for i, function in enumerate(functions):
        for node in ast.walk(function):
            if isinstance(node, ast.Name | ast.Attribute):
                named = by_name.get(node.id if isinstance(node, ast.Name) else node.attr, [])
                if len(named) <= MOST_NAMESAKES:
                    yield from ((i, j) for j in named if j != i)


def as_graph(functions: list[Function], pairs: set[tuple[int, int]]) -> Graph:
    """Edges run both ways, and from each node to itself."""
    edges = {*pairs, *((j, i) for i, j in pairs), *((i, i) for i in range(len(functions)))}
    targets, sources = np.array(sorted(edges), np.int32).T
    words = jaxops.pack_bags([hashed_words(function.name) for function in functions])
    by_source = jaxops.group(sources, len(functions))
    by_target = jaxops.group(targets, len(functions), indices_are_sorted=True)
    return jax.device_put(Graph(words, by_source, by_target))


@nnx.jit
def predict(model: Network, graph: Graph) -> Array:
    return model(graph, training=False).argmax(axis=1)


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: Network, optimizer: nnx.Optimizer, graph: Graph, nodes: np.ndarray, labels: np.ndarray
) -> Array:
    def cross_entropy(model: Network) -> Array:
        logits = jaxops.index_select(model(graph, training=True), nodes)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = nnx.value_and_grad(cross_entropy)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be at least 1")

    found = {f: label for label, package in enumerate(PACKAGES) for f in functions_in(package)}
    if not found:
        raise SystemExit("This Python has no source files for its standard library to learn from.")
    functions, labels = list(found), np.array(list(found.values()), np.int32)
    pairs, order = set(mentions(functions)), np.random.default_rng(0).permutation(len(labels))
    held_out, training = np.split(order, [len(order) // 5])
    print(f"{len(functions)} functions with {len(pairs)} mentions, and the labels of ", end="")
    print(f"{len(held_out)} held out, on {jax.devices()[0].device_kind}")

    def trained_accuracy(title: str, graph: Graph) -> float:
        model, start = Network(nnx.Rngs(0)), time.perf_counter()
        optimizer = nnx.Optimizer(model, optax.adam(RATE), wrt=nnx.Param)
        for step in range(1, steps + 1):
            loss = train_step(model, optimizer, graph, training, labels[training])
            if step % 20 == 0 or step == steps:
                accuracy = float(np.mean((np.asarray(predict(model, graph)) == labels)[held_out]))
                print(
                    f"{title:13}  step {step:3}/{steps}  loss {loss:.3f}  "
                    f"held-out accuracy {accuracy:.1%}  {time.perf_counter() - start:.0f} s",
                    flush=True,
                )
        return accuracy

    with_edges = trained_accuracy("with edges", as_graph(functions, pairs))
    without_edges = trained_accuracy("without edges", as_graph(functions, set()))
    majority = np.bincount(labels[training]).argmax()
    print(f"Held-out accuracy: {with_edges:.1%}")
    print(f"No-edges baseline: {without_edges:.1%}")
    print(f"Majority baseline: {np.mean(labels[held_out] == majority):.1%} ({PACKAGES[majority]})")


if __name__ == "__main__":
    main()
