"""`sparse.lazy` of all that Optax ships. What a new release adds is run too, or fails to build."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxops import sparse
from tests.sparse.lazy import training

pytestmark = pytest.mark.usefixtures("standard_promotion", "rank_promotion")  # for Optax
RATE = optax.linear_schedule(0.25, 0.125, 2)
INNER = optax.sgd(RATE, momentum=0.5)
MASK = {"dense": True, "items": True, "users": False}
OLD_NAMES = {"inject_stateful_hyperparams", "multi_transform", "optimistic_adam"}


def _shipped():
    found = {"MultiSteps": optax.MultiSteps}
    for module in (optax, optax.contrib):
        for name, function in vars(module).items():
            result = getattr(function, "__annotations__", {}).get("return")
            if not name.startswith("_") and "GradientTransformation" in str(result):
                found[name] = function
    found |= {"nadam": optax.nadam, "nadamw": optax.nadamw}
    # `scale_by_adam` is all of `adam` but the learning rate.
    parts = {f"scale_by_{name}" for name in found}
    return {name: found[name] for name in found.keys() - parts - OLD_NAMES}


SHIPPED = _shipped()
# For the parameters that have no default, by their names.
REQUIRED = {
    "learning_rate": RATE,
    "inner": INNER,
    "opt": INNER,
    "tx": INNER,
    "optimizer": INNER,
    "base_optimizer": INNER,
    "mask": MASK,
    "freeze_mask": MASK,
    "decay": 0.5,
    "step_size": 0.5,
    "step_size_fn": RATE,
    "max_norm": 2.0,
    "max_delta": 0.5,
    "clipping": 0.5,
    "threshold": 0.25,
    "max_consecutive_errors": 2,
    "every_k_schedule": 2,
    "max_backtracking_steps": 3,
    "max_linesearch_steps": 3,
    "should_transform_fn": lambda step: step % 2 == 0,
}
# Float32 holds these exactly. With the default, Optax's own `1 - 0.999**t` has four good digits.
DECAYS = {"b2": 0.875, "b3": 0.875}
LABELS = {"dense": "a", "items": "b", "users": "c"}
BY_LABEL = {"a": INNER, "b": optax.adagrad(RATE), "c": optax.adam(RATE, b2=0.875)}
BUILT = {
    "adafactor": lambda make: make(RATE, min_dim_size_to_factor=2, momentum=0.5),
    "add_noise": lambda make: make(0.5, 0.5, key=0),
    "noisy_sgd": lambda make: make(RATE, key=0),
    "apply_every": lambda make: make(2),
    "chain": lambda make: make(optax.clip_by_global_norm(2.0), optax.adamw(RATE, b2=0.875)),
    "named_chain": lambda make: make(("clip", optax.clip(1.0)), ("step", INNER)),
    "partition": lambda make: make(BY_LABEL, LABELS),
    "inject_hyperparams": lambda make: make(optax.adamw)(RATE, b2=0.875),
    "stateless": lambda make: make(lambda updates, _: jax.tree.map(jnp.tanh, updates)),
    "stateless_with_tree_map": lambda make: make(lambda update, param: update * param),
    "snapshot": lambda make: make("norm", optax.tree.norm),
    "measure_with_ema": lambda make: make(lambda tree: jax.tree.map(jnp.square, tree), 0.5),
    "lookahead": lambda make: make(INNER, 2, 0.5),
    "sam": lambda make: make(INNER, optax.sgd(0.5)),
    "rprop": lambda make: make(0.25),
    "lion": lambda make: make(RATE, b1=0.75, b2=0.875),  # A sum of zero must be exactly that.
    "sm3": lambda make: make(0.25),
    "galore": lambda make: make(RATE, rank=2),
    "reduce_on_plateau": lambda make: optax.chain(INNER, make(patience=1)),
    "differentially_private_aggregate": lambda make: make(1.0, 1.0, key=0),
    "dpsgd": lambda make: make(RATE, 1.0, 1.0, key=0),
}
DELAYING = {"MultiSteps", "apply_every", "sam"}
# These take no gradient like the parameters, but one for each example or for half of a pair.
OTHER_GRADIENTS = {"differentially_private_aggregate", "dpsgd", "lookahead"}
DENSE = {
    *("adafactor", "adaptive_grad_clip", "fromage", "lamb", "lars", "mechanize", "sm3"),
    *("dadapt_adamw", "momo", "momo_adam", "prodigy", "scale_by_distance_over_gradients"),
    *("scale_by_param_block_norm", "scale_by_param_block_rms", "scale_by_trust_ratio"),
    *("lbfgs", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"),
    *("add_noise", "noisy_sgd", "sophia", "flatten", "galore", "muon"),
}
NOISY = {"add_noise", "noisy_sgd"}  # They draw other numbers in float64.
TAKEN = sorted(SHIPPED.keys() - DELAYING - OTHER_GRADIENTS)


def build(name):
    make = SHIPPED[name]
    if name in BUILT:
        return BUILT[name](make)
    parameters = inspect.signature(make).parameters.values()
    required = {p.name: REQUIRED[p.name] for p in parameters if p.default is p.empty}
    return make(**required, **{p.name: DECAYS[p.name] for p in parameters if p.name in DECAYS})


def _value(params):
    return sum(jnp.sum((leaf - 0.5) ** 2) for leaf in jax.tree.leaves(params)) / 64


def options_for(name):
    def options(gradients):
        value = 1 + _value(gradients) / 16
        if "linesearch" in name or name == "lbfgs":
            return {"value": value, "grad": gradients, "value_fn": _value}
        if name == "sophia":
            return {"obj_fn": _value}
        takes_value = "polyak" in name or "momo" in name or "plateau" in name
        return {"value": value} if takes_value else {}

    return options


@pytest.mark.parametrize("name", TAKEN)
def test_a_step_is_optaxs_with_the_unused_rows_put_back(name):
    tx = build(name)
    dtype = np.float32 if name in NOISY else np.float64
    training.check_training(tx, options=options_for(name), dtype=dtype)
    reasons = training.dense_tables(tx, options_for(name))
    assert bool(reasons) == (name in DENSE), reasons


@pytest.mark.parametrize("name", ["adamw", "adopt", "lamb", "optimistic_adam_v2", "radam", "rprop"])
def test_combine_takes_what_is_only_a_rule_for_each_parameter(name):
    optimizer = sparse.combine(build(name), sparse.sgd(1), training.TABLES)
    params = training.draw_params()
    gradients = training.sparse_gradients(params, training.draw_batches()[2])
    new, _ = jax.eval_shape(optimizer.step, params, optimizer.init(params), gradients)
    assert new.keys() == params.keys()


@pytest.mark.parametrize("name", sorted(DELAYING))
def test_what_holds_updates_back_is_refused(name):
    with pytest.raises(ValueError, match="lazy: tx holds updates of items back"):
        training.check_training(build(name))
