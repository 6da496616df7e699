"""The one check that every call passes. It denies by default, and the strictest rule wins."""

import asyncio
import difflib
import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perdure.kernel.core.errors import ConfigError, NotAllowed
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.core.options import seconds, whole
from perdure.kernel.tools.policy import Action, Allow, Deny, Policy
from perdure.kernel.tools.tool import Approval, Gated

POLICY_TIMEOUT = 60


class Ruling(NamedTuple):
    approvals: list[Approval]
    """One for each person who must agree."""
    reason: str


def why_hidden(tool: Gated, meta: RunMeta, policies: Sequence[Policy] = ()) -> str | None:
    """Why a model is not even shown this tool."""
    if not meta.caller.trust.reaches(tool.rules.trust):
        return f"{tool.spec.name} needs {tool.rules.trust} trust, and the caller has {meta.caller.trust}."
    for policy in policies:
        if isinstance(policy, _Blocked) and tool.spec.name in policy.names:
            return f"{tool.spec.name} is blocked."
    return None


async def judge(tool: Gated, action: Action, policies: Sequence[Policy]) -> Ruling:
    """Raises `NotAllowed`."""
    if hidden := why_hidden(tool, action.meta):
        raise NotAllowed(hidden)
    try:
        own = await tool.approval(action.arguments)
    except Exception as error:
        raise NotAllowed(f"The approval rule of {action.tool} raised {error!r}, which denies.") from error
    approvals, reasons = ([own], ["the tool asks for approval"]) if own else ([], [])
    for policy in policies:
        name = getattr(policy, "__name__", type(policy).__name__)
        try:
            verdict = policy(action)
            if inspect.isawaitable(verdict):
                verdict = await asyncio.wait_for(verdict, POLICY_TIMEOUT)
        except Exception as error:
            raise NotAllowed(f"The policy {name} raised {error!r}, which denies.") from error
        match verdict:
            case Allow():
                reasons += [str(verdict.reason)] if verdict.reason else []
            case Approval():
                approvals.append(verdict)
                reasons.append(f"the policy {name} asks for approval")
            case Deny():
                raise NotAllowed(str(verdict.reason) or f"The policy {name} denies this call.")
            case _:
                raise NotAllowed(f"The policy {name} returned no Allow, Deny or Approval, which denies.")
    return Ruling(_merged(approvals) if approvals else [], "; ".join(reasons) or "no rule objects")


def _merged(approvals: list[Approval]) -> list[Approval]:
    """One for each addressee. Whoever is named also does for a rule that names nobody."""
    merged = []
    for to in dict.fromkeys(each.to for each in approvals if each.to) or [None]:
        rules = [each for each in approvals if each.to in (to, None)]
        timeouts = [seconds(each.timeout, "timeout") for each in rules if each.timeout is not None]
        prompt = "\n".join(dict.fromkeys(each.prompt for each in rules if each.prompt))
        merged.append(Approval(to, min(timeouts, default=None), prompt))
    return merged


@dataclass(frozen=True)
class _Blocked:
    names: frozenset[str]

    def __call__(self, action: Action) -> Allow | Deny:
        return Deny(f"{action.tool} is blocked.") if action.tool in self.names else Allow()


@dataclass(frozen=True)
class _Capped:
    names: frozenset[str]
    limit: int

    def __call__(self, action: Action) -> Allow | Deny:
        if action.tool in self.names and action.calls >= self.limit:
            return Deny(f"One run may call {action.tool} at most {self.limit} times.")
        if not self.names and action.all_calls >= self.limit:
            return Deny(f"One run may make at most {self.limit} calls.")
        return Allow()


def block_tools(*names: str) -> Policy:
    """A policy that denies these tools, and hides them from the model."""
    return _Blocked(_names(names))


def cap_calls(limit: int, *names: str) -> Policy:
    """A policy that lets one run call each of these tools `limit` times. With none, all tools together."""
    whole(limit, "The cap on calls", 0, 10**9, ConfigError)
    return _Capped(_names(names), limit)


def misspelt(policies: Iterable[Policy], tools: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each name in a policy that is no tool's but is close to one. A workflow's tools are not known."""
    for policy in policies:
        for name in sorted(policy.names) if isinstance(policy, _Blocked | _Capped) else ():
            if name not in tools:
                yield from ((name, near) for near in difflib.get_close_matches(name, tools, 1, 0.8))


def _names(names: Sequence[str]) -> frozenset[str]:
    if odd := [each for each in names if not isinstance(each, str)]:
        raise ConfigError(f"{odd[0]!r} is not a tool's name. Give each name as a string.")
    return frozenset(names)
