"""The permission check that every call passes: the caller's trust, the tool's own rule, and each policy.

A model chooses the calls, and whoever writes to it can influence the choice. So this check fails closed. One
refusal denies the call whatever the other rules say, and so does a rule that raises, hangs or returns
something else. Approvals add up: each addressee that any rule names must agree.
"""

import asyncio
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perdure.agents.policies import BlockTools
from perdure.kernel.core.errors import NotAllowed
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.core.options import seconds
from perdure.kernel.tools.policy import Action, Allow, Deny, Policy
from perdure.kernel.tools.tool import Approval, Gated

POLICY_TIMEOUT = 60
"""Seconds. A policy may ask another service, but one that hangs must end in a denial."""


class Ruling(NamedTuple):
    """The outcome for a call that no rule denies."""

    approvals: list[Approval]
    """An approval for each addressee who must agree."""
    reason: str


def why_hidden(tool: Gated, meta: RunMeta, policies: Sequence[Policy] = ()) -> str | None:
    """Why a model may not even be shown this tool, or None if it may."""
    if not meta.caller.trust.reaches(tool.rules.trust):
        return f"{tool.spec.name} needs {tool.rules.trust} trust, and the caller has {meta.caller.trust}."
    for policy in policies:
        if isinstance(policy, BlockTools) and tool.spec.name in policy.tools:
            return f"{tool.spec.name} is blocked."
    return None


async def judge(tool: Gated, action: Action, policies: Sequence[Policy]) -> Ruling:
    """Apply every rule to a call. Raises `NotAllowed` if any denies it."""
    if hidden := why_hidden(tool, action.meta):
        raise NotAllowed(hidden)
    try:
        own = await tool.approval(action.arguments)
        # Another framework's tool is given data, and a policy is to see what its function will.
        if policies and (typed := getattr(tool, "typed", None)):
            action = replace(action, arguments=typed(action.arguments))
    except Exception as error:
        raise NotAllowed(f"The approval rule of {action.tool} raised {error!r}, which denies.") from error
    approvals = [own] if isinstance(own, Approval) else list(own or ())
    reasons = ["the tool asks for approval"] if own else []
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
    """One approval for each addressee, with the strictest of its rules. Without `to`, that is the owners."""
    merged = []
    for to in dict.fromkeys(each.to for each in approvals):
        rules = [each for each in approvals if each.to == to]
        timeouts = [seconds(each.timeout, "timeout") for each in rules if each.timeout is not None]
        prompt = "\n".join(dict.fromkeys(each.prompt for each in rules if each.prompt))
        allow_self = all(each.allow_self for each in rules)
        count = max(each.count for each in rules)
        merged.append(Approval(to, min(timeouts, default=None), prompt, allow_self, count))
    return merged
