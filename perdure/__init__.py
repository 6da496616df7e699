"""Agents that survive crashes, deploys and week-long waits, and never repeat a side effect."""

from perdure.agents.agent import Agent
from perdure.agents.tool import tool
from perdure.fabric.requests import Request
from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.infrastructure.serving_factory import Settings, connect, enqueue, run
from perdure.kernel.agent.bounds import Budget, Retry
from perdure.kernel.agent.protocol import Context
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
from perdure.kernel.core.identity import AgentId, Caller, RunMeta, Trust
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, LLMClient
from perdure.kernel.messaging.events import Event, EventKind, StreamEvent
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.kernel.tools.tool import Approval, Effect, ToolContext

__all__ = [
    "Agent",
    "AgentId",
    "AlreadySettled",
    "Approval",
    "Budget",
    "Caller",
    "ChatMessage",
    "ConfigError",
    "Conflict",
    "Context",
    "Effect",
    "Event",
    "EventKind",
    "File",
    "GenerationOptions",
    "Image",
    "InvalidInput",
    "LLMClient",
    "ModelError",
    "NotAllowed",
    "NotExecuted",
    "OutcomeUnknown",
    "PerdureError",
    "Reasoning",
    "Request",
    "RequestKind",
    "RequestNotFound",
    "Retry",
    "Run",
    "RunCancelled",
    "RunEnded",
    "RunFailed",
    "RunMeta",
    "RunNotFound",
    "RunPaused",
    "RunState",
    "Runtime",
    "Settings",
    "Status",
    "Stopped",
    "StorageFull",
    "StreamEvent",
    "Text",
    "ThreadBusy",
    "ToolContext",
    "ToolFailed",
    "ToolResult",
    "ToolUse",
    "Trust",
    "Unavailable",
    "Unstorable",
    "Usage",
    "connect",
    "enqueue",
    "run",
    "tool",
]
