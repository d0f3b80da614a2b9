"""A fastText-style classifier: which standard-library package does a function come from?

Each function's source is a ragged bag of hashed words and word pairs. `embedding_bag` averages
their vectors, and `index_add` applies each step's update to the rows that were looked up.
"""

import argparse
import ast
import collections
import functools
import itertools
import re
import sysconfig
import time
import tokenize
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops

PACKAGES = (
    *("asyncio", "collections", "concurrent", "email", "http", "importlib"),
    *("logging", "multiprocessing", "unittest", "urllib", "wsgiref", "xml"),
)
BUCKETS, WIDTH, BATCH, MOST_WORDS = 2**17, 32, 32, 200
TABLE_RATE, HEAD_RATE = 500.0, 0.5  # A row's gradient is divided by its bag's length.


class Example(NamedTuple):
    ids: list[int]
    label: int


class Model(NamedTuple):
    table: Array
    head: Array


def functions_in(package: str) -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        if "test" in path.parts[-3:]:
            continue
        with tokenize.open(path) as file:
            lines = file.readlines()
        for node in ast.parse("".join(lines)).body:
            for member in node.body if isinstance(node, ast.ClassDef) else [node]:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield "".join(lines[member.lineno - 1 : member.end_lineno])


def hashed_features(source: str) -> list[int]:
    words = re.findall(r"[a-z]+", source.lower())[:MOST_WORDS]
    features = {*words, *map(" ".join, itertools.pairwise(words))}
    return sorted(zlib.crc32(feature.encode()) % BUCKETS for feature in features)


def load_examples() -> list[Example]:
    # Equal functions count once, so that none is in both the training and the held-out set.
    labels = {
        tuple(hashed_features(source)): label
        for label, package in enumerate(PACKAGES)
        for source in functions_in(package)
    }
    if not labels:
        raise SystemExit("This Python has no source files for its standard library to learn from.")
    return [Example(list(ids), label) for ids, label in labels.items()]


def as_batch(examples: list[Example]) -> tuple[jaxops.Bags, np.ndarray]:
    bags = jaxops.pack_bags([example.ids for example in examples])
    return bags, np.array([example.label for example in examples], np.int32)


@jax.jit
def predict(model: Model, bags: jaxops.Bags) -> Array:
    return jaxops.embedding_bag(model.table, bags, mode="mean") @ model.head


@functools.partial(jax.jit, donate_argnums=0)
def train_step(model: Model, bags: jaxops.Bags, labels: Array, decay: float) -> tuple[Model, Array]:
    # The gradient is taken in the looked-up rows alone, so a step's cost follows the batch.
    looked_up = Model(jaxops.embedding(model.table, bags.indices), model.head)
    positions = bags._replace(indices=jnp.arange(len(bags.indices)))

    def cross_entropy(model: Model) -> Array:
        log_odds = jax.nn.log_softmax(predict(model, positions))
        return -jaxops.index_select(log_odds, (jnp.arange(len(labels)), labels)).mean()

    loss, gradient = jax.value_and_grad(cross_entropy)(looked_up)
    table = jaxops.index_add(model.table, bags.indices, -decay * TABLE_RATE * gradient.table)
    return Model(table, model.head - decay * HEAD_RATE * gradient.head), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs

    rng, examples = np.random.default_rng(0), load_examples()
    examples = [examples[i] for i in rng.permutation(len(examples))]
    held_out, training = examples[: len(examples) // 5], examples[len(examples) // 5 :]
    held_out_bags, held_out_labels = as_batch(held_out)
    print(f"{len(training)} functions to train on and {len(held_out)} held out, from ", end="")
    print(f"{len(PACKAGES)} packages, on {jax.devices()[0].device_kind}")

    def accuracy(model: Model) -> float:
        return float(np.mean(predict(model, held_out_bags).argmax(axis=1) == held_out_labels))

    head = jax.random.normal(jax.random.key(0), (WIDTH, len(PACKAGES))) / WIDTH**0.5
    model, start = Model(jnp.zeros((BUCKETS, WIDTH)), head), time.perf_counter()
    for epoch in range(epochs):
        order, losses = rng.permutation(len(training)), []
        for first in range(0, len(order) - BATCH + 1, BATCH):
            batch = as_batch([training[i] for i in order[first : first + BATCH]])
            model, loss = train_step(model, *batch, 1 - epoch / epochs)
            losses.append(loss)
        print(
            f"epoch {epoch + 1:2}/{epochs}  loss {np.mean(losses):.3f}  "
            f"held-out accuracy {accuracy(model):.1%}  {time.perf_counter() - start:.0f} s",
            flush=True,
        )

    ((majority, _),) = collections.Counter(example.label for example in training).most_common(1)
    print(f"Held-out accuracy: {accuracy(model):.1%}")
    print(f"Majority baseline: {np.mean(held_out_labels == majority):.1%} ({PACKAGES[majority]})")


if __name__ == "__main__":
    main()
