"""Leaves out the runs that say least, unless `--exhaustive` is given. The markers stand in
pyproject.toml."""

import itertools
import zlib

import jax


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the samples' other tests too")
    parser.addoption("--cases", type=int, help="run at most so many cases of each test")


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


def _sample(items, count):
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = sorted(cases, key=lambda item: zlib.crc32(item.nodeid.encode()))
        is_whole = any(map(cases[0].get_closest_marker, ["quick", "all_cases"]))
        yield from cases if is_whole else cases[:count]


def pytest_collection_modifyitems(config, items):
    wanted = items if config.getoption("exhaustive") else filter(_is_wanted, items)
    kept = set(_sample(wanted, config.getoption("cases")))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
