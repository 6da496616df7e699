"""Agents that survive crashes, deploys and week-long waits, and never repeat a side effect."""

from perdure.agents.agent import Agent
from perdure.agents.gate import block_tools, cap_calls
from perdure.agents.router import Router, Score
from perdure.agents.tool import tool
from perdure.agents.workflow import Workflow, workflow
from perdure.fabric.audit import Finding, Verification
from perdure.fabric.requests import Request
from perdure.fabric.run import Run, RunState, UnreadMessage
from perdure.fabric.runtime import Runtime
from perdure.fabric.schedules import Overlap, Schedule
from perdure.fabric.stats import Stats
from perdure.infrastructure.serving_factory import Settings, connect, enqueue, run
from perdure.kernel.agent.bounds import Budget, ContextLimits, Retry, Supervision
from perdure.kernel.agent.extensions import Augment, ContextBlock, Health, Middleware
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
from perdure.kernel.core.identity import AgentId, Caller, RunMeta, TopicId, Trust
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
    "AgentId",
    "Allow",
    "AlreadySettled",
    "Approval",
    "Augment",
    "Budget",
    "Busy",
    "Caller",
    "ChatMessage",
    "Child",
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
    "StartOptions",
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
    "TopicId",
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
    "enqueue",
    "run",
    "tool",
    "workflow",
]
