"""The optional packages that the modules need."""

import importlib.util


def require_flax(module: str) -> None:
    for package in ("flax", "optax"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{module} needs the package {package}. Install jaxops with its extra `flax`: "
                'in its source folder, run `pip install ".[flax]"`.',
                name=package,
            )
