"""Flax and Optax are optional."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import jaxops


def test_importing_jaxops_imports_neither_flax_nor_optax():
    program = "import sys, jaxops, jaxops.sparse; print({'flax', 'optax'} & set(sys.modules))"
    folder = Path(jaxops.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    assert output.strip() == "set()"


@pytest.mark.parametrize("package", ["flax", "optax"])
@pytest.mark.parametrize("module", ["jaxops.nnx", "jaxops.linen"])
def test_a_missing_package_names_the_extra(module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(
        ModuleNotFoundError, match=rf"{module} needs the package {package}.*\[flax\]"
    ):
        importlib.import_module(module)
