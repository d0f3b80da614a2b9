"""A recommender whose item table is sharded by rows, so that no device ever holds all of it.

The data is made up: each shopper has a hidden taste, and mostly buys items of that taste. From a
ragged bag of past purchases, the model tells the next one from a random item. The batch is sharded
over the same devices as the table. Without several accelerators, it runs on four CPU devices.
"""

import argparse
import time

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxops
import jaxops.nnx

WIDTH, TASTES, MOST_PURCHASES, LOYALTY = 16, 8, 12, 0.9
ITEMS_ON_A_DEVICE, SHOPPERS_ON_A_DEVICE = 1024, 256


class Recommender(nnx.Module):
    def __init__(self, items: int, rngs: nnx.Rngs) -> None:
        by_rows = {"out_sharding": ("devices", None)}
        self.items = jaxops.nnx.EmbeddingBag(
            items, WIDTH, sparse=True, embedding_metadata=by_rows, rngs=rngs
        )

    def __call__(self, purchases: jaxops.Bags, candidates: Array) -> Array:
        """How much more each shopper wants the first of two candidates than the second."""
        shoppers, pairs = self.items(purchases), self.items(candidates[..., None])
        return (shoppers * (pairs[:, 0] - pairs[:, 1])).sum(axis=1)


def draw_batch(rng: np.random.Generator, items: int, devices: int) -> tuple[jaxops.Bags, Array]:
    """Item i is of taste i % TASTES, so each taste is spread over all devices."""
    shape = (SHOPPERS_ON_A_DEVICE * devices, MOST_PURCHASES + 1)
    tastes = rng.integers(TASTES, size=(shape[0], 1))
    liked = rng.integers(items // TASTES, size=shape) * TASTES + tastes
    bought = np.where(rng.random(shape) < LOYALTY, liked, rng.integers(items, size=shape))
    pasts = [own[1 : rng.integers(2, shape[1] + 1)] for own in bought]
    candidates = np.stack([bought[:, 0], rng.integers(items, size=shape[0])], axis=1)
    batch = jaxops.pack_bags(pasts, shards=devices), candidates.astype(np.int32)
    return jax.device_put(batch, jax.P("devices"))


@nnx.jit
def accuracy(model: Recommender, purchases: jaxops.Bags, candidates: Array) -> Array:
    return (model(purchases, candidates) > 0).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: Recommender, optimizer: jaxops.nnx.Optimizer, purchases: jaxops.Bags, candidates: Array
) -> Array:
    def ranking_loss(model: Recommender) -> Array:
        return -jax.nn.log_sigmoid(model(purchases, candidates)).mean()

    loss, gradients = jaxops.nnx.value_and_grad(ranking_loss)(model)
    optimizer.update(model, gradients)
    return loss


def train(steps: int, devices: int) -> None:
    rng, items = np.random.default_rng(0), ITEMS_ON_A_DEVICE * devices
    # Under jit, each device draws only its own rows.
    model = nnx.jit(lambda: Recommender(items, nnx.Rngs(0)))()
    optimizer = jaxops.nnx.Optimizer(model, optax.identity(), sparse=jaxops.sparse.adam(0.05))
    table = model.items.embedding[...]
    print(f"A table of {table.shape}, with {table.addressable_shards[0].data.shape} on a device")

    held_out = draw_batch(rng, items, devices)
    untrained, start = float(accuracy(model, *held_out)), time.perf_counter()
    for step in range(1, steps + 1):
        loss = float(train_step(model, optimizer, *draw_batch(rng, items, devices)))
        if step % 20 == 0:
            print(f"step {step:3}/{steps}  loss {loss:.3f}  {time.perf_counter() - start:.0f} s")
    print(f"Held-out accuracy: {accuracy(model, *held_out):.1%}")
    print(f"Untrained baseline: {untrained:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be at least 1")

    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    print(f"{len(devices)} devices of kind {devices[0].device_kind}")
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((len(devices),), ("devices",), explicit, devices=devices)):
        train(steps, len(devices))


if __name__ == "__main__":
    main()
