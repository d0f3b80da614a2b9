"""Opens the pickles of earlier formats, which name each class by the module it was in then."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_ROOT = "jaxops._src."
# From format 1: those whose classes can be in parameters, states, bags, modules and optimizers.
_MOVED = {
    "bags": "core.bags",
    "modules": "flax",
    "primitive": "core.primitive",
    "primitives.rows.step": "primitives.rows.optimizer",
    "recurrent_params": "core.recurrent_params",
}


def _present_name(name: str) -> str | None:
    for old, new in _MOVED.items():
        if f"{name}.".startswith(f"{_ROOT}{old}."):
            return _ROOT + new + name.removeprefix(_ROOT + old)
    return None


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        present = _present_name(name)
        if present is None:
            return None
        return importlib.machinery.ModuleSpec(name, self, loader_state=present, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        present = importlib.import_module(module.__spec__.loader_state)
        vars(module)["__getattr__"] = lambda name: getattr(present, name)


def find_moved_modules() -> None:
    sys.meta_path.append(_MovedModules())
