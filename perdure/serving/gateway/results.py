"""What the methods give."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from perdure.fabric.internals import Schedule
from perdure.kernel.agent.extensions import Health
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.records import RequestKind, Status

T = TypeVar("T")


class Result(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Items(Result, Generic[T]):
    items: list[T]


class Page(Result, Generic[T]):
    items: list[T]
    next: str | int | None = Field(description="What asks for the next page, or null after the last.")


class Problem(Result):
    code: str
    message: str
    retry_after: float | None = None


class Failure(Result):
    error: Problem


class Request(Result):
    id: str
    kind: RequestKind
    run_id: str
    tool: str | None
    arguments: dict[str, Any] | None
    prompt: str
    to: str | None
    expires_at: datetime | None
    answer_schema: dict[str, Any] | None = Field(alias="schema")
    opened_at: datetime
    agent: str
    thread: str
    caller: str
    root: str
    metadata: dict[str, Any] | None = Field(
        description="Shown to owners, and to an addressee who is not the run's own caller."
    )
    run_ended: bool = Field(description="Whether it is a doubt that has outlived its run.")
    approved_by: list[str] = Field(description="Who has approved this call already.")
    excluded: list[str] = Field(description="Who may deny it, but not approve it.")
    can_settle: bool = Field(description="If false, the arguments, prompt, schema and approvers are hidden.")
    can_view_run: bool


class Run(Result):
    id: str
    agent: str
    thread: str
    status: Status
    reason: str
    requests: list[Request]
    usage: Usage
    created_at: datetime
    updated_at: datetime
    parent: str | None
    blocked_child: str | None
    root: str
    caller: str
    code: str | None
    metadata: dict[str, Any] | None = Field(description="Only owners are shown it.")
    tenant: str
    rewound_from: str | None
    rewinds: list[str] = Field(description="The runs that were rewound from this one, oldest first.")


class RunOutcome(Run):
    output: Any = Field(None, description="There once it has completed.")
    error: Problem | None = Field(None, description="There if it has failed.")


class FoundRun(Run):
    preview: str = Field(description="The start of its input, as one line.")


class LateDecision(Result):
    """`id` is the request's. Only owners are told who decided, and why."""

    id: str
    outcome: str
    at: datetime
    by: str | None
    reason: str


class Inspection(RunOutcome):
    kind: Literal["agent", "workflow"] | None = Field(description="Null if only a worker has the agent.")
    can_cancel: bool
    can_signal: bool
    can_resume: bool
    why_no_resume: str | None = Field(description="There if it is failed or blocked, and cannot resume.")
    can_rewind: bool
    can_record: bool
    late_decisions: list[LateDecision] = Field(description="Those after the run's end, which no event has.")


class TreeRun(Run):
    depth: int
    detached: bool


class Tree(Items[TreeRun]):
    truncated: bool


class Event(Result):
    run_id: str
    seq: int
    kind: str
    at: datetime
    data: dict[str, Any]


class StreamEvent(Result):
    cursor: str
    run_id: str
    agent: str
    kind: str
    data: dict[str, Any]


class Thread(Result):
    """The run, its status and the time are those of the thread's newest run."""

    agent: str
    thread: str
    title: str = Field(description="How its first message begins.")
    run_id: str
    status: Status
    updated_at: datetime


class SentMessage(Result):
    id: str
    role: Literal["user", "assistant", "tool"]
    text: str
    blocks: list[dict[str, Any]]
    interrupted: bool


class Message(SentMessage):
    at: datetime


class Writer(Result):
    id: str
    trust: Trust


class Attached(Result):
    name: str
    media_type: str
    size: int


class Attachment(Attached):
    data: str = Field(description="In base64.")


class CallFailure(Result):
    type: str | None = Field(description="A tool's own type of error is shown only to owners.")
    verdict: str | None
    closed: bool = Field(description="Whether the run stopped waiting for the call.")


class ChatEntry(SentMessage):
    """A message whose images and files are in `attachments`, and not among its blocks."""

    at: datetime | None = Field(description="Null while it is queued.")
    run_id: str
    step: int | None = Field(description="That of a model's whole reply, as in its `text.delta` events.")
    writer: Writer | None = Field(description="Null unless a caller wrote it.")
    attachments: list[Attached]
    failure: CallFailure | None


class RunSummary(Result):
    id: str
    status: Status
    reason: str
    usage: Usage


class Transcript(Page[ChatEntry]):
    runs: list[RunSummary] = Field(description="Those to which the messages belong.")


class ThreadState(Result):
    current: Run | None = Field(description="The unfinished run that holds the thread.")
    queued: list[ChatEntry] = Field(description="The first 100 that wait. Cancel its run to withdraw one.")
    more_queued: int
    doubts: list[Request] = Field(description="Those that the last 20 ended runs have left open.")
    version: str = Field(description="It changes when one of these runs does.")


class Node(Result):
    """An element of Markdown. A string among its children is text."""

    tag: str = Field(description="The name that HTML has for it.")
    children: list["Node | str"]
    line: int | None = Field(None, description="Where an outermost block begins, counted from 0.")
    href: str | None = None
    title: str | None = None
    start: int | None = None
    align: Literal["left", "center", "right"] | None = None


class Briefing(Result):
    """The agent, the input and the last messages are those of the request's root."""

    request: Request
    agent: str
    input: Any
    messages: list[Message]
    parameters: dict[str, Any] | None = Field(description="The tool's JSON Schema, if this gateway has it.")


class Prompt(Result):
    system: str
    messages: list[SentMessage]
    tools: list[dict[str, Any]]
    output_schema: dict[str, Any] | None
    options: dict[str, Any]
    left_out: list[dict[str, Any]]


class Settled(Result):
    id: str
    error: Problem | None


class Count(Result):
    count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ListedSchedule(Schedule):
    """The last run's status and start are null if there is no such run, or it has been erased."""

    last_status: Status | None
    last_at: datetime | None


class Tool(Result):
    name: str
    description: str
    parameters: dict[str, Any]
    effect: str | None
    trust: Trust | None
    approval: Literal["always", "sometimes", "never"] = Field(
        description="Whether the tool itself asks for one. A policy may ask too."
    )


class Agent(Result):
    """Only owners are told of tools, models and health, and only the default tenant's of workers.

    `kind` is null if only a worker has the agent.
    """

    name: str
    kind: Literal["agent", "workflow"] | None
    description: str
    takes_input: bool
    input_schema: dict[str, Any] | None = Field(description="Null if it takes none, or that is not known.")
    tools: list[Tool] = []
    models: list[str] = []
    health: dict[str, Health] = {}
    workers: int | None = None


class Worker(Result):
    id: str
    agents: list[str]
    lease: float
    format: int


class Failures(Result):
    code: str
    runs: int


class Me(Result):
    tenant: str
    caller: str
    trust: Trust
    roles: list[str]
    all_tenants: bool = Field(description="Whether you may name another tenant in `Perdure-Tenant`.")
