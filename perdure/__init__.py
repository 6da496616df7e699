"""Agents that survive crashes, deploys and week-long waits, and never repeat a side effect."""

from perdure.agents.agent import Agent
from perdure.agents.tool import tool
from perdure.agents.workflow import Workflow, workflow
from perdure.fabric.requests import Request
from perdure.fabric.run import Run, RunState, UnreadMessage
from perdure.fabric.runtime import Runtime
from perdure.fabric.schedules import Overlap, Schedule
from perdure.infrastructure.serving_factory import Settings, connect, enqueue, run
from perdure.kernel.agent.bounds import Budget, Retry, Supervision
from perdure.kernel.agent.protocol import Child, Context
from perdure.kernel.agent.starting import Busy, StartOptions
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
from perdure.kernel.core.identity import AgentId, Caller, RunMeta, TopicId, Trust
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
    "Busy",
    "Caller",
    "ChatMessage",
    "Child",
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
    "Overlap",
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
    "Schedule",
    "Settings",
    "StartOptions",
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
    "TopicId",
    "Trust",
    "Unavailable",
    "UnreadMessage",
    "Unstorable",
    "Usage",
    "Workflow",
    "connect",
    "enqueue",
    "run",
    "tool",
    "workflow",
]
