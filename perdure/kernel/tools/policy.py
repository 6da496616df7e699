"""Rules on what may be called."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from perdure.kernel.core.identity import RunMeta
from perdure.kernel.tools.tool import Approval


@dataclass(frozen=True, slots=True)
class Action:
    """A call that `agent` wants to make. `calls` counts the run's earlier calls of this tool that passed."""

    tool: str
    arguments: Mapping[str, Any]
    meta: RunMeta
    calls: int = 0
    all_calls: int = 0
    agent: str = ""


@dataclass(frozen=True, slots=True)
class Allow:
    """A policy's answer that it has nothing against a call. Other policies and approvals still apply."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Deny:
    """A policy's refusal of a call. The model is told the reason."""

    reason: str = ""


class Policy(Protocol):
    """Judges a call: a function, sync or async, from an `Action` to `Allow`, `Deny` or `Approval`.

    It may be asked about one call more than once. If it raises, it denies.
    """

    def __call__(self, action: Action, /) -> Allow | Deny | Approval | Awaitable[Allow | Deny | Approval]: ...
