"""The built-in policies, and the check that the tools which they name exist."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import whole
from perdure.kernel.tools.policy import Action, Allow, Deny, Policy

SIMILAR = 0.8
"""How alike two names must be, from 0 to 1, to pass for a typo. One wrong letter in five reaches this."""


@dataclass(frozen=True)
class _NamingTools:
    tools: frozenset[str]
    typed: frozenset[str]
    """The names that were given as text, and so can be misspelt."""


@dataclass(frozen=True)
class BlockTools(_NamingTools):
    def __call__(self, action: Action) -> Allow | Deny:
        return Deny(f"{action.tool} is blocked.") if action.tool in self.tools else Allow()


@dataclass(frozen=True)
class CapCalls(_NamingTools):
    """A cap on calls. As a policy it sees those of one run, and the engine adds those of the run's tree."""

    limit: int

    def counter(self, tool: str) -> str | None:
        """What a call of this tool counts towards: its name, "*" for all tools together, or None."""
        if not self.tools:
            return "*"
        return tool if tool in self.tools else None

    def refusal(self, tool: str) -> str:
        if self.tools:
            return f"One run, with its children, may call {tool} at most {self.limit} times."
        return f"One run, with its children, may make at most {self.limit} calls."

    def __call__(self, action: Action) -> Allow | Deny:
        made = action.calls if self.tools else action.all_calls
        if self.counter(action.tool) and made >= self.limit:
            return Deny(self.refusal(action.tool))
        return Allow()


def block_tools(*names: Any) -> Policy:
    """A policy that denies these tools, and hides them from the model. Give the tools, or their names."""
    return BlockTools(*_named(names))


def cap_calls(limit: int, *names: Any) -> Policy:
    """A policy that lets one run, with its scripts and children, call each of these tools `limit` times.

    Give the tools, or their names. With none, the limit is on all calls together.
    """
    whole(limit, "The cap on calls", 0, 10**9, ConfigError)
    return CapCalls(*_named(names), limit)


def name_of_tool(candidate: Any) -> str | None:
    """The name under which a tool, a function or an agent is called, or None if it is none of those."""
    kind = type(candidate)
    if hasattr(kind, "validate") and hasattr(candidate, "spec"):
        return str(candidate.spec.name)
    if hasattr(kind, "admit"):
        return str(candidate.name)
    if callable(candidate) and not isinstance(candidate, type):
        return getattr(candidate, "__name__", None)
    return None


def _named(given: Sequence[Any]) -> tuple[frozenset[str], frozenset[str]]:
    names = set()
    for each in given:
        name = each if isinstance(each, str) else name_of_tool(each)
        if name is None:
            raise ConfigError(f"{each!r} is no tool. Give each tool, or its name, as an argument of its own.")
        names.add(name)
    return frozenset(names), frozenset(each for each in given if isinstance(each, str))


def check_spelling(policies: Iterable[Policy], tools: Collection[str]) -> None:
    """Refuse a policy that misspells a tool's name, as it would guard nothing.

    A name like no other is let through, as it may be that of another worker's tool.
    """
    for policy in policies:
        if not isinstance(policy, _NamingTools):
            continue
        for name in sorted(policy.typed):
            if name not in tools and (meant := near_miss(name, tools)):
                raise ConfigError(
                    f"A policy names the tool {name}, which no agent here has. Did you mean {meant}? "
                    f"If {name} is right, give the policy the tool itself in place of its name."
                )


def near_miss(name: str, tools: Collection[str]) -> str | None:
    by_lower_case = {tool.lower(): tool for tool in sorted(tools)}
    similar = difflib.get_close_matches(name.lower(), by_lower_case, 1, SIMILAR)
    # An MCP server's prefix= goes before the names of its tools.
    prefixed = [tool for tool in by_lower_case if tool.endswith(f"_{name.lower()}")]
    return next((by_lower_case[each] for each in [*similar, *prefixed]), None)
