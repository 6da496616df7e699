"""What a request holds besides its messages, and how much room that leaves for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from perdure.agents import allocator
from perdure.agents.agent import Agent
from perdure.fabric.engine.policies import RunPolicies
from perdure.fabric.storage.store import Data
from perdure.kernel.core.errors import Stopped
from perdure.kernel.tools.native import HostedTool
from perdure.kernel.tools.tool import ToolSpec

Pairs = tuple[tuple[str, str], ...]

READER_TOKENS = 120
"""Kept free for the tool that reads on, so that offering it does not change how results are cut."""


@dataclass(frozen=True, slots=True)
class PromptPrefix:
    """A request's system prompt and tools. `tokens` is their size, and `room` is left for messages."""

    system: str
    tools: Sequence[ToolSpec]
    tokens: int
    room: float
    evidence: Data
    """What the log says of it."""


async def hidden_tools(agent: Agent[Any], policies: RunPolicies) -> dict[str, str]:
    """Each tool that the model is not to be shown, with the reason."""
    hidden = {}
    for name, tool in agent.tools.items():
        if why := await policies.why_not_offered(agent, tool, isinstance(tool, HostedTool)):
            hidden[name] = why
    return hidden


@lru_cache(maxsize=256)
def build(
    agent: Agent[Any], prompt_parts: Pairs, hidden_reasons: Pairs, window: int | None, tools_version: int
) -> PromptPrefix:
    """Fit the system prompt and the tools into the window.

    Most runs of an agent have the same prefix, so it is cached. `tools_version` is only part of the cache's
    key.
    """
    parts = dict(prompt_parts)
    hidden = dict(hidden_reasons)
    if agent.format.instructions:
        parts["output"] = agent.format.instructions
    system = "\n\n".join(parts.values())
    room = window - allocator.reply_reserve(window, agent.options.max_tokens) if window else math.inf
    room -= allocator.text_tokens(system)
    offered = [tool.spec for name, tool in agent.tools.items() if name not in hidden]
    if room <= 0:
        raise Stopped(
            f"The system prompt of {agent.name} leaves no room in a window of {window:,} tokens. Shorten it.",
            "context_overflow",
        )
    tools, dropped = allocator.fit_tools(offered, room / 2)  # the other half is for messages
    sizes = {name: allocator.text_tokens(text) for name, text in parts.items()}
    sizes["tools"] = sum(map(allocator.tool_tokens, tools))
    evidence: dict[str, Any] = {"window": window, "parts": sizes, "tools": [each.name for each in tools]}
    if hidden:
        evidence["hidden"] = hidden
    if dropped:
        evidence["dropped"] = [each.name for each in dropped]
    # In a tiny window the reader's reserve is a quarter of the room, so that some is left for messages.
    room -= sizes["tools"] + (min(READER_TOKENS, room / 4) if tools and window else 0)
    return PromptPrefix(system, tools, sum(sizes.values()), room, evidence)
