"""Which tests a plain run leaves out, as a pytest plugin.

A run that names no tests is the quick one. It leaves out:

- the tests marked `slow`;
- the repeats of a test on further backends. Each runs on the first of its own in `BACKENDS`, unless it is
  marked `every_backend`.

Naming tests, by path, `-k`, `-m` or `--lf`, runs all that match. So does PERDURE_TEST_ALL=1.
"""

import os

import pytest

BACKENDS = ["memory", "sqlite", "postgres", "redis"]
"""Cheapest first. The last is PostgreSQL with Redis."""


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes over a second, and a quicker test covers its feature")
    config.addinivalue_line("markers", "every_backend: is about storage, so a quick run tries each backend")


def pytest_report_header(config):
    if is_quick(config):
        return "quick run: no slow tests, and one backend for most. For everything: scripts/test --all"
    return None


def pytest_collection_modifyitems(config, items):
    if not is_quick(config):
        return
    cheapest = {}
    for item in items:
        if (cost := backend_cost(item)) is not None:
            cheapest[function_of(item)] = min(cost, cheapest.get(function_of(item), cost))

    def is_left_out(item):
        is_repeat = backend_cost(item) not in (None, cheapest.get(function_of(item)))
        if is_repeat and not item.get_closest_marker("every_backend"):
            return True
        return item.get_closest_marker("slow") is not None

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def is_quick(config):
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    has_filter = config.option.keyword or config.option.markexpr or config.getoption("lf", False)
    return not (has_paths or has_filter or os.environ.get("PERDURE_TEST_ALL") == "1")


def function_of(item):
    return item.parent, item.originalname


def backend_cost(item):
    """The place in `BACKENDS` of a parameter such as "sqlite" or "sqlite-replayed", or None."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = (each.partition("-")[0] for each in parameters if isinstance(each, str))
    return next((BACKENDS.index(name) for name in names if name in BACKENDS), None)
