"""One call of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

from perdure.kernel.core.content import ChatMessage, ContentBlock
from perdure.kernel.core.usage import Usage
from perdure.kernel.tools.tool import ToolSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationOptions:
    """An agent's settings for each model call. None leaves the choice to the provider.

    `effort` is how hard the model is to reason, and `cache` asks for prompt caching. `extra` is merged into
    the request's body as it is. A tool in it must be safe to repeat, as a `HostedTool` must.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    effort: str | None = None
    cache: bool = True
    extra: Mapping[str, Any] = field(default_factory=dict)


class LeftOut(TypedDict):
    """An image or file in whose place one model is shown a line of text."""

    model: str
    message: str
    """The id of the message that holds it."""
    index: int
    """Its place among that message's attachments, from 0."""
    attachment: str
    """Its name, type and size."""
    reason: str
    error: NotRequired[str]
    """The provider's refusal, if there was one."""


@dataclass(frozen=True, slots=True)
class LLMRequest:
    """What a model is sent in one call, in no provider's format.

    Every call in `messages` has its result. `output_schema` asks for a JSON object as the answer.
    """

    system: str
    messages: Sequence[ChatMessage]
    tools: Sequence[ToolSpec] = ()
    output_schema: Mapping[str, Any] | None = None
    options: GenerationOptions = field(default_factory=GenerationOptions)
    summarizing: bool = False
    """True if the request asks for a summary of the thread, not for the agent's reply."""
    route: Mapping[str, Any] | None = None
    """The `route` of the agent's last reply in this run, so that a router can keep to its choice."""
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """The same dict at each step of a run, while one worker has it. A client may keep its encoding here."""
    left_out: Sequence[LeftOut] = ()
    """What the thread's earlier replies, of any model, have reported as `left_out`."""


class StopReason(StrEnum):
    """Why a model's reply ended."""

    END = "end"
    """The reply is whole. Only now may its calls run."""
    LENGTH = "length"
    """A token limit cut the reply off."""
    PAUSE = "pause"
    """The provider asks to be called again with this reply appended."""
    REFUSAL = "refusal"


@dataclass(frozen=True, slots=True)
class LLMResponse:
    """A model's reply: its `blocks`, why it stopped, what it used, and which `model` gave it."""

    blocks: tuple[ContentBlock, ...]
    stop: StopReason = StopReason.END
    usage: Usage = field(default_factory=Usage)
    model: str = ""
    route: Mapping[str, Any] | None = None
    """How a router chose the model. It is recorded."""
    hosted: tuple[str, ...] = ()
    """The name of a hosted tool for each call that the provider ran."""
    left_out: tuple[LeftOut, ...] = ()
    """The attachments that this call was the first to leave out. They are recorded."""


@runtime_checkable
class ForeignModel(Protocol):
    """A model of Pydantic AI's, for which the runtime makes an `LLMClient`."""

    def request_stream(self, *arguments: Any, **keywords: Any) -> Any: ...


class LLMClient(Protocol):
    """A model. Besides `generate`, a client may have any of these members:

    - `context_window`: the tokens that a request and its reply can take.
    - `priced`: if false, the client is never called under a limit on cost.
    - `prepare()`: a coroutine that is awaited at each step, before those two are read.
    - `cost_of(usage)`: prices the estimate for a call that was cut short.
    - `extra_bodies`: mappings that it adds to each request's body, which are checked for hosted tools.
    - `qualified_name`: the "provider:name" by which `limits.models` knows it.
    - `server_url` and `key_digest`: clients that have these and the name in common back off together after
      a 429. Neither may hold a secret.
    """

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        """Make one attempt, and pass the reply's text to `on_text` as it arrives.

        Raises `ModelError`, also for a stream that ends early. It never retries: the runtime does that,
        on durable timers.
        """
