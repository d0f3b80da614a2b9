"""The Linen lookup modules."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.typing import DTypeLike

from jaxops._src.checkpoints import embeddings
from jaxops._src.core import validate
from jaxops._src.core.bags import Bags
from jaxops._src.core.native import Implementation
from jaxops._src.core.validate import Input
from jaxops._src.flax import collection_calls, joined_bags, tables
from jaxops._src.flax.collection import CONTENTS, Collection, FeaturesOf, Modes, Paddings, Sizes
from jaxops._src.flax.collection_calls import Inputs, SampleWeights
from jaxops._src.flax.joined_bags import OP, Name, Stored, Table
from jaxops._src.ops import lookups


class _Table(linen.Module):
    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: linen.initializers.Initializer = tables.default_init
    implementation: Implementation = None

    def setup(self) -> None:
        shape = tables.table_shape(op := type(self).__name__, self.num_embeddings, self.features)

        def init(key: Array) -> Any:
            table = self.embedding_init(key, shape, self.param_dtype)
            return tables.without_padding(op, table, self.padding_idx)

        self.embedding = self.param("embedding", init)

    @linen.nowrap
    def _options(self, overrides: dict[str, Any], *more: str) -> dict[str, Any]:
        names = ("padding_idx", "scale_grad_by_freq", "implementation", *more)
        return {**{name: getattr(self, name) for name in names}, **overrides}

    @linen.nowrap
    def from_torch(self, state_dict: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The variables for `apply`, from `prefix + "weight"`."""
        table = embeddings.read_table(state_dict, prefix)
        shape, name = (self.num_embeddings, self.features), f"{prefix}weight"
        embedding = tables.as_parameter("from_torch", name, table, shape, self.param_dtype)
        return {"params": {"embedding": embedding}}


class Embed(_Table):
    """`jaxops.embedding` on the parameter `embedding`. Its variables are Linen's."""

    def __call__(self, indices: Input, **options: Any) -> Array:
        out = lookups.embedding(self.embedding, indices, **self._options(options))
        return tables.cast(out, self.dtype)

    def attend(self, query: Array) -> Array:
        """`query @ embedding.T`, for tied weights."""
        return tables.attend(query, self.embedding, self.dtype)


class EmbeddingBag(_Table):
    """`jaxops.embedding_bag` on the parameter `embedding`."""

    _: dataclasses.KW_ONLY
    mode: str = "mean"
    include_last_offset: bool = False

    def __call__(
        self, indices: Input | Bags, offsets: Input | None = None, **options: Any
    ) -> Array:
        options = self._options(options, "mode", "include_last_offset")
        return tables.cast(
            lookups.embedding_bag(self.embedding, indices, offsets, **options), self.dtype
        )


class EmbeddingBagCollection(linen.Module):
    """Bags of many tables, as `jaxops.nnx.EmbeddingBagCollection`."""

    num_embeddings: Sizes
    features: Sizes | int
    _: dataclasses.KW_ONLY
    mode: Modes = "mean"
    features_of: FeaturesOf | None = None
    padding_idx: Paddings = None
    store_contents: bool | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: linen.initializers.Initializer = tables.default_init
    implementation: Implementation = None

    @linen.nowrap
    def _collection(self) -> Collection:
        return Collection.of(self.num_embeddings, self.features, self.features_of, self.padding_idx)

    def setup(self) -> None:
        collection = self._collection()
        self.modes = collection.modes(self.mode)

        def init(key: Array) -> Stored:
            keys = jax.random.split(key, len(collection.tables))
            key_of = dict(zip(collection.tables, keys, strict=True))

            def draw(table: Table) -> Array:
                rows = self.embedding_init(key_of[table], table.shape, self.param_dtype)
                return tables.without_padding(OP, rows, table.padding)

            return collection.store(draw)

        collection.check_contents(self.get_variable("params", CONTENTS, {}))
        is_new = not self.has_variable("params", "embedding")
        self.embedding = self.param("embedding", init)
        if is_new and collection.stores_contents(self.store_contents):
            self.put_variable("params", CONTENTS, {collection.contents(): None})

    def __call__(self, inputs: Inputs, *, per_sample_weights: SampleWeights = None) -> Any:
        caller = validate.make_caller(OP, self.implementation)
        call = collection_calls.checked_call(
            self._collection(), self.modes, self.param_dtype, inputs, per_sample_weights
        )
        results = joined_bags.look_up(call.features, dict(self.embedding), call.bags, caller)
        return tables.cast(call.arranged(results), self.dtype)

    def table(self, name: Name) -> Array:
        """One table's rows."""
        return self._collection().rows_of(self.embedding, name)

    @linen.nowrap
    def from_torch(self, state_dict: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The variables for `apply`, from `f"{prefix}{name}.weight"` for each table."""
        collection = self._collection()
        arrays = embeddings.read_tables(state_dict, prefix, collection.torch_names())
        params: dict[str, object] = {"embedding": collection.load(arrays, self.param_dtype)}
        if collection.stores_contents(self.store_contents):
            params[CONTENTS] = {collection.contents(): None}
        return {"params": params}
