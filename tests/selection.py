"""Leaves out the runs that say least, unless `--exhaustive` is given. The markers stand in
pyproject.toml."""

import zlib

import jax


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the samples' other tests too")


def _is_wanted(item):
    implementation = getattr(item, "callspec", None) and item.callspec.params.get("implementation")
    if implementation is None or (implementation == "native" and jax.default_backend() == "gpu"):
        return True
    # The same for both implementations, and unchanged when other tests come and go.
    lot = zlib.crc32(item.nodeid.replace("native", "").replace("xla", "").encode()) >> 8
    if item.get_closest_marker("sweep"):
        return implementation == "native" or lot % 6 == 0
    if item.get_closest_marker("takes_turns"):
        return implementation == ["native", "xla"][lot % 2]
    return True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
        items[:] = filter(_is_wanted, items)
