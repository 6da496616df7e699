"""What an agent of OpenAI Agents may have, and a guest may not, as it would not be recorded."""

import inspect
from collections.abc import Mapping
from typing import Any

from agents import (
    Agent,
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    ImageGenerationTool,
    WebSearchTool,
)
from agents.tool import ToolOriginType, get_function_tool_origin

from perdure.frameworks.openai_agents.model import spec_of
from perdure.kernel.core.errors import ConfigError

_HOSTED = (CodeInterpreterTool, FileSearchTool, ImageGenerationTool, WebSearchTool)
"""The hosted tools that a guest may have, if they are safe to repeat (see `agents/hosted.py`)."""

_RUN_OPTIONS = ("max_turns", "hooks", "run_config", "error_handlers")
_THREADS = "Start its runs with thread=, which keeps the conversation."
_WAYS_OUT = {
    "context": "Give connect(deps=...), which its tools get as their context.",
    **dict.fromkeys(("session", "conversation_id", "previous_response_id"), _THREADS),
}
_SUBAGENT_OPTIONS = ("on_stream", "session", "conversation_id", "previous_response_id", "input_builder")


def is_harmless(tool: Any) -> bool:
    return isinstance(tool, _HOSTED) and spec_of(tool).repeatable


def check_options(agent: Agent[Any], options: Mapping[str, Any]) -> None:
    for option in options:
        if option not in _RUN_OPTIONS:
            way_out = _WAYS_OUT.get(option, f"Of Runner.run's it takes {', '.join(_RUN_OPTIONS)}.")
            raise ConfigError(f"durable() cannot give agent {agent.name} {option}=. {way_out}")
    for option in ("sandbox", "input_queue"):
        if getattr(options.get("run_config"), option, None) is not None:
            raise ConfigError(f"Agent {agent.name} has run_config.{option}, which cannot be recorded.")


def check_agent(agent: Agent[Any]) -> None:
    what = f"Agent {agent.name}"
    if any(kind.__name__ == "SandboxAgent" for kind in type(agent).__mro__):
        raise ConfigError(
            f"{what} is a SandboxAgent, whose session cannot be recorded. Give it function tools."
        )
    for server in agent.mcp_servers:
        if getattr(server, "max_retry_attempts", 0):
            raise ConfigError(
                f"{what} has an MCP server with max_retry_attempts, which repeats calls. Leave that at 0."
            )
    for tool in agent.tools:
        if isinstance(tool, _HOSTED):
            continue
        if not isinstance(tool, FunctionTool):
            raise ConfigError(
                f"{what} has a {type(tool).__name__}, whose calls cannot be recorded. "
                "Give a function tool, or a server in mcp_servers."
            )
        if tool.qualified_name != tool.name or tool.defer_loading:
            raise ConfigError(f"{what} has the tool {tool.name} in a namespace or deferred. Give it plainly.")
        if (origin := get_function_tool_origin(tool)) and origin.type is ToolOriginType.MCP:
            raise ConfigError(
                f"{what} has the MCP tool {tool.name} in tools. Give its server in mcp_servers."
            )


def subagent_options(tool: FunctionTool) -> dict[str, Any]:
    """What `as_tool` was given. The SDK keeps that only in the tool's function."""
    run = getattr(tool.on_invoke_tool, "_invoke_tool_impl", None)
    if run is None:
        raise ConfigError(f"The sub-agent {tool.name} has another on_invoke_tool than as_tool gave it.")
    given = inspect.getclosurevars(run).nonlocals
    refused = {
        **{option: given[option] is not None for option in _SUBAGENT_OPTIONS},
        "parameters": given["should_capture_tool_input"],
        "guardrails": tool.tool_input_guardrails or tool.tool_output_guardrails,
        "a timeout": tool.timeout_seconds,
    }
    if option := next((option for option, is_set in refused.items() if is_set), None):
        raise ConfigError(f"The sub-agent {tool.name} has {option}, which its child run cannot be given.")
    if tool.needs_approval:
        raise ConfigError(
            f"The sub-agent {tool.name} has needs_approval. Give durable(approval=[{tool.name!r}]) instead."
        )
    kept = ("max_turns", "hooks", "run_config", "custom_output_extractor")
    return {option: given[option] for option in kept if given[option] is not None}
