"""The NNX lookup modules."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict
from jax import Array
from jax.typing import DTypeLike

from jaxops._src.checkpoints import embeddings
from jaxops._src.core import validate
from jaxops._src.core.bags import Bags
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.validate import Input
from jaxops._src.flax import collection_calls, joined_bags, tables
from jaxops._src.flax.collection import Collection, FeaturesOf, Modes, Paddings, Sizes, sizes_of
from jaxops._src.flax.collection_calls import Inputs, SampleWeights
from jaxops._src.flax.joined_bags import OP, Name, Stored, Table
from jaxops._src.flax.nnx.contents import Contents, descriptions_in
from jaxops._src.flax.nnx.loading import assign, build, loader
from jaxops._src.ops import lookups, reduction, renorm


def _drawn(draw: Callable[[Any], nnx.Param[Array]], keys: Any) -> nnx.Param[Array]:
    """On explicit axes, a table that is sharded after it is drawn would be whole on each device."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return draw(keys)
    shardings = jax.tree.map(lambda array: array.sharding, jax.eval_shape(draw, keys))
    if not any(any(sharding.spec) for sharding in jax.tree.leaves(shardings)):
        return draw(keys)
    try:
        return jax.jit(jax.sharding.auto_axes(draw, out_sharding=shardings))(keys)
    except ValueError:  # The initialiser names explicit axes itself.
        return draw(keys)


class _Lookups(nnx.Module):
    """The options that all lookup modules take."""

    def __init__(
        self,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        sparse: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        **unknown: Any,
    ) -> None:
        validate.refuse_keywords(op := type(self).__name__, unknown)
        if max_norm is not None and not validate.static_float(op, "max_norm", max_norm) >= 0:
            raise ValueError(f"{op}: max_norm must not be negative, got {max_norm}")
        self.max_norm, self.norm_type = max_norm, renorm.checked_norm_type(op, norm_type)
        self.sparse = validate.static_flag(op, "sparse", sparse)
        self.dtype, self.param_dtype = dtype, param_dtype
        self.implementation = validate.make_caller(op, implementation).implementation

    def _parameter(self, table: Any, metadata: Mapping[str, Any]) -> nnx.Param[Array]:
        return nnx.Param(table, **metadata, **({"sparse": True} if self.sparse else {}))

    def _renormalise(self, table: nnx.Param[Array], ids: Array, caller: Caller) -> None:
        """Ignores ids out of range."""
        limit = jnp.asarray(self.max_norm)
        table.set_value(
            renorm.unchecked_renorm(table[...], ids, limit, p=self.norm_type, caller=caller)
        )


class _Table(_Lookups):
    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        padding_idx: int | None = None,
        scale_grad_by_freq: bool = False,
        embedding_init: nnx.Initializer = tables.default_init,
        embedding_metadata: Mapping[str, Any] = MappingProxyType({}),
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        shape = tables.table_shape(op := type(self).__name__, num_embeddings, features)
        self.num_embeddings, self.features = shape
        self.padding_idx, self.scale_grad_by_freq = padding_idx, scale_grad_by_freq

        def draw(key: Array) -> nnx.Param[Array]:
            table = self._parameter(
                embedding_init(key, shape, self.param_dtype), embedding_metadata
            )
            return tables.without_padding(op, table, padding_idx)

        self.embedding = _drawn(draw, rngs.params())

    def _options(self, overrides: dict[str, Any], *more: str) -> tuple[Caller, dict[str, Any]]:
        names = ("padding_idx", "scale_grad_by_freq", "implementation", *more)
        options = {name: getattr(self, name) for name in names} | overrides
        return validate.make_caller(type(self).__name__, options.pop("implementation")), options

    @loader
    def from_torch(self, state_dict: Mapping[str, Any], prefix: str = "", **options: Any) -> Any:
        """Reads `prefix + "weight"`, into this module or, called on the class, into a new one."""
        return _load(self, "from_torch", embeddings.read_table(state_dict, prefix), options)

    @loader
    def from_flax(self, module: nnx.Embed, **options: Any) -> Any:
        """Reads the table of a `flax.nnx.Embed`, as `from_torch` does."""
        if not isinstance(module, nnx.Embed):
            raise TypeError(
                f"from_flax: module must be a flax.nnx.Embed, got {type(module).__name__}"
            )
        return _load(self, "from_flax", module.embedding[...], options)


def _load(target: Any, op: str, table: Any, options: dict[str, Any]) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(table.dtype)
    found = {"param_dtype": dtype, "embedding_init": nnx.initializers.zeros}
    module = build(target, op, table.shape, found, options)
    shape = module.num_embeddings, module.features
    assign(module.embedding, tables.as_parameter(op, "the table", table, shape, module.param_dtype))
    return module


class Embed(_Table):
    """`jaxops.embedding` on the parameter `embedding`."""

    def __call__(self, indices: Input, **options: Any) -> Array:
        caller, options = self._options(options)
        lookup = lookups.plan_embedding(caller, self.embedding[...], indices, **options)
        if self.max_norm is not None:
            self._renormalise(self.embedding, lookup.arrays[0], caller)
        return tables.cast(lookup(self.embedding[...]), self.dtype)

    def attend(self, query: Array) -> Array:
        """`query @ embedding.T`, for tied weights. Its gradient reaches every row."""
        return tables.attend(query, self.embedding[...], self.dtype)


class EmbeddingBag(_Table):
    """`jaxops.embedding_bag` on the parameter `embedding`."""

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        validate.check_choice("EmbeddingBag", "mode", mode, reduction.MODES)
        super().__init__(num_embeddings, features, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def __call__(
        self, indices: Input | Bags, offsets: Input | None = None, **options: Any
    ) -> Array:
        caller, options = self._options(options, "mode", "include_last_offset")
        lookup = lookups.plan_embedding_bag(
            caller, self.embedding[...], indices, offsets, **options
        )
        if self.max_norm is not None:
            self._renormalise(self.embedding, lookups.used_ids(lookup), caller)
        return tables.cast(lookup(self.embedding[...]), self.dtype)


class EmbeddingBagCollection(_Lookups):
    """Bags of many tables, with one parameter `embedding[str(width)]` for each width.

    `num_embeddings` is a list or a dict of each table's rows. `features` is one width, or one for
    each table, and so are `mode` and `padding_idx`. `features_of` gives, for a table, the names of
    the inputs that share it.
    """

    contents: Mapping[str, nnx.Param[Any]] = MappingProxyType({})  # unless they are stored

    def __init__(
        self,
        num_embeddings: Sizes,
        features: Sizes | int,
        *,
        mode: Modes = "mean",
        features_of: FeaturesOf | None = None,
        padding_idx: Paddings = None,
        store_contents: bool | None = None,
        embedding_init: nnx.Initializer = tables.default_init,
        embedding_metadata: Mapping[str, Any] = MappingProxyType({}),
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.collection = Collection.of(num_embeddings, features, features_of, padding_idx)
        modes = self.collection.modes(mode)
        # Frozen, since NNX hashes a module's static attributes.
        self.mode: Modes = mode if isinstance(mode, str) else FrozenDict(modes)
        if self.collection.stores_contents(store_contents):
            self.contents = Contents.of(self.collection)

        def draw_table(table: Table, key: Array) -> nnx.Param[Array]:
            # Boxed, since an initialiser may bring metadata. Only the joined tables are sharded.
            rows = embedding_init(key, table.shape, self.param_dtype)
            return tables.without_padding(OP, nnx.Param(rows, eager_sharding=False), table.padding)

        def draw(group: list[Table], keys: list[Array]) -> nnx.Param[Array]:
            boxes = [draw_table(table, key) for table, key in zip(group, keys, strict=True)]
            whole = jnp.concatenate([box[...] for box in boxes])
            return self._parameter(whole, {**_initialiser_metadata(boxes[0]), **embedding_metadata})

        self.embedding = nnx.Dict(
            {
                width: _drawn(partial(draw, group), [rngs.params() for _ in group])
                for width, group in self.collection.groups().items()
            }
        )

    def _stored(self) -> Stored:
        self.collection.check_contents(descriptions_in(self.contents))
        return {key: self.embedding[key][...] for key in self.collection.groups()}

    def __call__(self, inputs: Inputs, *, per_sample_weights: SampleWeights = None) -> Any:
        """Takes each feature's `Bags` or `[..., L]` ids, and returns each one's `[..., width]`.

        For tables of one width, one array `[..., features, L]` gives `[..., features, width]`.
        `per_sample_weights` are arranged as `inputs` are, and may leave features out.
        """
        caller = validate.make_caller(OP, self.implementation)
        modes = self.collection.modes(self.mode)
        call = collection_calls.checked_call(
            self.collection, modes, self.param_dtype, inputs, per_sample_weights
        )
        if self.max_norm is not None:
            for key, ids in joined_bags.used_rows(call.features, call.bags).items():
                self._renormalise(self.embedding[key], ids, caller)
        results = joined_bags.look_up(call.features, self._stored(), call.bags, caller)
        return tables.cast(call.arranged(results), self.dtype)

    def table(self, name: Name) -> Array:
        """One table's rows."""
        return self.collection.rows_of(self._stored(), name)

    @loader
    def from_torch(self, state_dict: Mapping[str, Any], prefix: str = "", **options: Any) -> Any:
        """Reads each table's `f"{prefix}{name}.weight"`, as in a `ModuleDict` or `ModuleList`.

        Called on the class, it makes a module of all such keys.
        """
        if isinstance(self, type):
            arrays = embeddings.find_tables(state_dict, prefix)
            dtype = jnp.result_type(*arrays.values())
            found = {"param_dtype": dtype, "embedding_init": nnx.initializers.zeros}
            module = build(self, "from_torch", sizes_of(arrays), found, options)
        else:
            module = build(self, "from_torch", (), {}, options)
            arrays = embeddings.read_tables(state_dict, prefix, module.collection.torch_names())
        for key, table in module.collection.load(arrays, module.param_dtype).items():
            assign(module.embedding[key], table)
        return module


def _initialiser_metadata(parameter: nnx.Param[Array]) -> dict[str, Any]:
    return {k: v for k, v in parameter.get_metadata().items() if k != "eager_sharding"}
