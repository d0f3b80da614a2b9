"""Checks the arguments of a call of a collection, and arranges its results as they were."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._src.core import validate
from jaxops._src.core.bags import Bags
from jaxops._src.core.primitive import Caller
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_range, checked
from jaxops._src.flax.collection import ByName, Collection, items_for
from jaxops._src.flax.joined_bags import OP, CheckedBags, Feature, Features, Name
from jaxops._src.ops import lookups, reduction

Inputs = Checkable | ByName[Input | Bags]
SampleWeights = Input | ByName[Input | None] | None


@dataclasses.dataclass(frozen=True)
class Call:
    features: Features
    bags: CheckedBags | list[CheckedBags]  # all features' in one array, or each one's
    returns_dict: bool

    def arranged(self, results: Array | list[Array]) -> Array | list[Array] | dict[Name, Array]:
        if not self.returns_dict:
            return results
        return {feature.name: out for feature, out in zip(self.features, results, strict=True)}


def checked_call(
    collection: Collection,
    modes: Mapping[Name, str],
    dtype: DTypeLike,
    inputs: Inputs,
    weights: SampleWeights,
) -> Call:
    features = _features(collection, modes)
    names = {feature.name for feature in features}
    is_numbered = not collection.has_names and names == set(range(len(features)))
    if is_numbered:
        features = tuple(sorted(features, key=lambda feature: feature.name))
    if isinstance(inputs, Array | np.ndarray):
        bags = _checked_array(features, is_numbered, inputs, weights)
        return Call(features, bags, returns_dict=False)
    if isinstance(inputs, Bags) or not isinstance(inputs, Sequence | Mapping):
        raise TypeError(
            f"{OP}: inputs must be a list or a dict with each feature's bags, or one array of "
            f"[..., features, bag length], got {type(inputs).__name__}"
        )
    return Call(features, _checked_items(features, dtype, inputs, weights), not is_numbered)


def _features(collection: Collection, modes: Mapping[Name, str]) -> Features:
    return tuple(
        Feature(name, table, modes[table.name])
        for table in collection.tables
        for name in table.feature_names or [table.name]
    )


def _op_of(feature: Feature) -> str:
    return f"{OP}[{feature.name!r}]"


def _checked_items(
    features: Features, dtype: DTypeLike, inputs: Inputs, weights: SampleWeights
) -> list[CheckedBags]:
    names = [feature.name for feature in features]
    ids_of = items_for("inputs", inputs, names)
    weights_of = items_for(
        "per_sample_weights", {} if weights is None else weights, names, may_omit=True
    )

    def check(feature: Feature) -> CheckedBags:
        lookup = lookups.plan_embedding_bag(
            Caller(_op_of(feature), None),
            jax.ShapeDtypeStruct(feature.table.shape, dtype),
            ids_of[feature.name],
            mode=feature.mode,
            per_sample_weights=weights_of.get(feature.name),
        )
        return CheckedBags(*lookup.arrays)

    return [check(feature) for feature in features]


def _checked_array(
    features: Features, is_numbered: bool, inputs: Checkable, weights: SampleWeights
) -> CheckedBags:
    ids = validate.as_indices(OP, "inputs", inputs)
    widths = dict.fromkeys(feature.table.key for feature in features)
    if ids.shape[-2:-1] != (len(features),) or len(widths) > 1 or not is_numbered:
        raise ValueError(
            f"{OP}: one array of inputs must be [..., {len(features)}, bag length], for a list of "
            f"tables of one width whose features are numbered from 0, got shape {ids.shape} and "
            f"widths {', '.join(widths)}"
        )

    def check(ids: np.ndarray) -> None:
        for position, feature in enumerate(features):
            check_range(_op_of(feature), "indices", 0, feature.table.rows, ids[..., position, :])

    sample_weights = None if weights is None else _checked_weights(features, ids, weights)
    return CheckedBags(jnp.asarray(checked(check, ids)), None, sample_weights)


def _checked_weights(features: Features, ids: Checkable, weights: SampleWeights) -> Array:
    for feature in features:
        if feature.mode in reduction.EXTREMA:
            raise ValueError(
                f"{_op_of(feature)}: per_sample_weights needs mode 'sum' or 'mean', got "
                f"{feature.mode!r}. To weight only some features, pass lists."
            )
    array = validate.as_data(OP, "per_sample_weights", weights)
    validate.check_shape(OP, "per_sample_weights", array, ids.shape, "like inputs")
    return array
