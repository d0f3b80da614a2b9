"""A pickle names each class by its module. This keeps those names valid when files move."""

import importlib
import sys
from types import ModuleType

_ROOT = "jaxops._src."
# The modules that have moved: where each is now, and what an old pickle can name in it.
_MOVED = {
    "bags": ("core.bags", {"Bags"}),
    "modules": ("flax", set()),
    "modules.collection": ("flax.collection", {"Collection"}),
    "modules.joined_bags": ("flax.joined_bags", {"Table"}),
    "modules.linen": ("flax.linen", set()),
    "modules.linen.lookups": (
        "flax.linen.lookups",
        {"Embed", "EmbeddingBag", "EmbeddingBagCollection"},
    ),
    "modules.linen.recurrent": ("flax.linen.recurrent", {"GRU", "LSTM", "RNN"}),
    "modules.nnx": ("flax.nnx", set()),
    "modules.nnx.gradients": ("flax.nnx.gradients", {"Gradients"}),
    "modules.nnx.lookups": (
        "flax.nnx.lookups",
        {"Embed", "EmbeddingBag", "EmbeddingBagCollection"},
    ),
    "modules.nnx.optimizer": ("flax.nnx.optimizer", {"Optimizer"}),
    "modules.nnx.recurrent": ("flax.nnx.recurrent", {"GRU", "LSTM", "RNN"}),
    "modules.recurrent": ("flax.recurrent", {"default_recurrent_init"}),
    "primitive": ("core.primitive", {"Caller"}),
    "primitives.rows.step": ("primitives.rows.optimizer", {"Rule", "Settings"}),
    "recurrent_params": ("core.recurrent_params", {"Architecture", "LSTMState", "RNNWeights"}),
}


class _Alias(ModuleType):
    """Imports its target, which may need Flax, only when asked for one of `names`.

    Tools that probe every entry of `sys.modules` for some attribute thus import nothing.
    """

    def __init__(self, name: str, target: str, names: set[str]) -> None:
        super().__init__(name)
        self._target = target
        self._names = names

    def __getattr__(self, name: str) -> object:
        if name not in self._names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(self._target), name)


def alias_moved_modules() -> None:
    """Lets old pickles open. Python imports `jaxops`, and so runs this, before any submodule."""
    for old, (present, names) in _MOVED.items():
        sys.modules[_ROOT + old] = _Alias(_ROOT + old, _ROOT + present, names)


def name_classes_after(module_name: str) -> None:
    """Makes new pickles name the classes in a public module's `__all__` by that module."""
    module = sys.modules[module_name]
    for name in module.__all__:
        exported = getattr(module, name)
        if isinstance(exported, type):
            exported.__module__ = module_name
