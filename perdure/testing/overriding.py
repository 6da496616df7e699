"""Another model or function, for the length of a test."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.router import Model, names_in
from perdure.agents.tool import FunctionTool, is_async
from perdure.agents.workflow import Workflow
from perdure.kernel.core.errors import ConfigError


@contextmanager
def override(
    target: Any, /, *, model: Model | None = None, fn: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Inside the block, give an agent another `model`, or a tool or workflow another `fn`.

    Enter it before `connect`, and an agent needs no key for its real model. A tool keeps its rules.
    """
    changes: dict[str, Any]
    if isinstance(target, Agent) and model is not None and fn is None:
        changes = {
            "model": model,
            "profile": replace(target.profile, models=names_in(model)),
        }
    elif isinstance(target, FunctionTool) and fn is not None and model is None:
        changes = {"fn": fn, "rules": replace(target.rules, blocking=not is_async(fn))}
    elif isinstance(target, Workflow) and fn is not None and model is None:
        changes = {"fn": fn}
    else:
        raise ConfigError(
            f"{target!r} cannot be overridden so. Give an agent model=, or a @tool or @workflow fn=."
        )
    before = {name: getattr(target, name) for name in changes}
    vars(target).update(changes)
    try:
        yield
    finally:
        vars(target).update(before)
