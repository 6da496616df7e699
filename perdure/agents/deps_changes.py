"""Warns of a tool that keeps state in the deps. A replay does not run the tool, so that state is lost.

The changes are not recorded and made again, as deps may be shared between runs and may hold secrets.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

logger = logging.getLogger("perdure")


@contextmanager
def warning_of_changes(deps: Any, agent: str, tool: str) -> Iterator[None]:
    """Notices a field that is set, and a list, dict or set among the fields that grows or shrinks."""
    before = _fields(deps)
    yield
    for name, (value, size) in _fields(deps).items():
        if name not in before or before[name][0] is not value or before[name][1] != size:
            _warn_once(agent, tool)


def _fields(deps: Any) -> dict[Any, tuple[Any, int]]:
    fields = dict(deps if isinstance(deps, dict) else getattr(deps, "__dict__", {}))
    return {
        name: (value, len(value) if isinstance(value, list | dict | set) else 0)
        for name, value in fields.items()
    }


@lru_cache(maxsize=1000)
def _warn_once(agent: str, tool: str) -> None:
    logger.warning(
        "The deps (or context) of agent %s changed during its tool %s. After a crash or a wait, that change "
        "is not made again. Return what later steps need, or keep it in your database.",
        agent,
        tool,
    )
