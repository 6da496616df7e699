"""Agents that survive crashes, deploys and week-long waits, and never repeat a side effect on their own."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.agents.agent import Agent
    from perdure.agents.policies import block_tools, cap_calls
    from perdure.agents.router import Router, Score
    from perdure.agents.tool import tool
    from perdure.agents.workflow import Workflow, workflow
    from perdure.client.client import Client
    from perdure.client.run import ClientRun
    from perdure.fabric.commands.bulk import Batch
    from perdure.fabric.commands.schedules import Overlap, Schedule
    from perdure.fabric.commands.settle import Request
    from perdure.fabric.run import Run, RunState, UnreadMessage
    from perdure.fabric.runtime import Runtime
    from perdure.fabric.storage.pauses import Pause
    from perdure.fabric.views.audit import Finding, Verification
    from perdure.fabric.views.briefing import Briefing
    from perdure.fabric.views.stats import Stats
    from perdure.frameworks.hosting import durable
    from perdure.infrastructure.serving_factory import App, Settings, connect, enqueue, run
    from perdure.kernel.agent.bounds import Budget, ContextLimits, Retry, Supervision
    from perdure.kernel.agent.extensions import Augment, ContextBlock, Health, Middleware
    from perdure.kernel.agent.protocol import Child, Context
    from perdure.kernel.agent.starting import Busy
    from perdure.kernel.core.content import ChatMessage, File, Image, Reasoning, Text, ToolResult, ToolUse
    from perdure.kernel.core.errors import (
        AlreadySettled,
        ConfigError,
        Conflict,
        InvalidInput,
        ModelError,
        NotAllowed,
        NotExecuted,
        OutcomeUnknown,
        PerdureError,
        Refused,
        RequestNotFound,
        RunCancelled,
        RunEnded,
        RunFailed,
        RunNotFound,
        RunPaused,
        Stopped,
        StorageFull,
        ThreadBusy,
        ToolFailed,
        Unavailable,
        Unstorable,
    )
    from perdure.kernel.core.identity import Caller, RunMeta, Trust
    from perdure.kernel.core.usage import Usage
    from perdure.kernel.llm.client import GenerationOptions, LLMClient, LLMRequest, LLMResponse
    from perdure.kernel.messaging.events import Event, EventKind, StreamEvent
    from perdure.kernel.runtime.records import RequestKind, Status
    from perdure.kernel.tools.native import HostedTool, ProviderDefinedTool
    from perdure.kernel.tools.policy import Action, Allow, Deny, Policy
    from perdure.kernel.tools.tool import Approval, Effect, ToolContext

__all__ = [
    "Action",
    "Agent",
    "Allow",
    "AlreadySettled",
    "App",
    "Approval",
    "Augment",
    "Batch",
    "Briefing",
    "Budget",
    "Busy",
    "Caller",
    "ChatMessage",
    "Child",
    "Client",
    "ClientRun",
    "ConfigError",
    "Conflict",
    "Context",
    "ContextBlock",
    "ContextLimits",
    "Deny",
    "Effect",
    "Event",
    "EventKind",
    "File",
    "Finding",
    "GenerationOptions",
    "Health",
    "HostedTool",
    "Image",
    "InvalidInput",
    "LLMClient",
    "LLMRequest",
    "LLMResponse",
    "Middleware",
    "ModelError",
    "NotAllowed",
    "NotExecuted",
    "OutcomeUnknown",
    "Overlap",
    "Pause",
    "PerdureError",
    "Policy",
    "ProviderDefinedTool",
    "Reasoning",
    "Refused",
    "Request",
    "RequestKind",
    "RequestNotFound",
    "Retry",
    "Router",
    "Run",
    "RunCancelled",
    "RunEnded",
    "RunFailed",
    "RunMeta",
    "RunNotFound",
    "RunPaused",
    "RunState",
    "Runtime",
    "Schedule",
    "Score",
    "Settings",
    "Stats",
    "Status",
    "Stopped",
    "StorageFull",
    "StreamEvent",
    "Supervision",
    "Text",
    "ThreadBusy",
    "ToolContext",
    "ToolFailed",
    "ToolResult",
    "ToolUse",
    "Trust",
    "Unavailable",
    "UnreadMessage",
    "Unstorable",
    "Usage",
    "Verification",
    "Workflow",
    "block_tools",
    "cap_calls",
    "connect",
    "durable",
    "enqueue",
    "run",
    "tool",
    "workflow",
]

# Lightest first, so that defining an agent does not load the engine. A name comes from the first that has it.
_HOMES = (
    "perdure.kernel.agent.bounds",
    "perdure.kernel.agent.extensions",
    "perdure.kernel.agent.protocol",
    "perdure.kernel.agent.starting",
    "perdure.kernel.core.content",
    "perdure.kernel.core.errors",
    "perdure.kernel.core.identity",
    "perdure.kernel.core.usage",
    "perdure.kernel.llm.client",
    "perdure.kernel.messaging.events",
    "perdure.kernel.runtime.records",
    "perdure.kernel.tools.native",
    "perdure.kernel.tools.policy",
    "perdure.kernel.tools.tool",
    "perdure.agents.agent",
    "perdure.agents.policies",
    "perdure.agents.router",
    "perdure.agents.tool",
    "perdure.agents.workflow",
    "perdure.frameworks.hosting",
    "perdure.fabric.views.audit",
    "perdure.fabric.commands.settle",
    "perdure.fabric.run",
    "perdure.fabric.runtime",
    "perdure.fabric.commands.schedules",
    "perdure.fabric.views.stats",
    "perdure.infrastructure.serving_factory",
    "perdure.client.client",
)

if not TYPE_CHECKING:  # a type checker would take any misspelt name for an export

    def __getattr__(name: str) -> object:
        if name in __all__:
            for home in _HOMES:
                if name in (found := vars(import_module(home))):
                    return globals().setdefault(name, found[name])
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
