"""Any model of Pydantic AI's, called without its agent.

Pydantic AI's messages have a JSON form, which serves here as one more wire format. So a thread is tidied,
bound to its prefix and sent again after a refusal just as it is for any provider.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn, cast

from perdure.infrastructure.providers import sanitize, schemas
from perdure.infrastructure.providers.anthropic import AnthropicModel
from perdure.infrastructure.providers.connection import load
from perdure.infrastructure.providers.endpoint import Endpoint, endpoint_of
from perdure.infrastructure.providers.errors import ADVICE, rejected, unavailable
from perdure.infrastructure.providers.model import StreamingModel, present
from perdure.infrastructure.providers.openai import OpenAIModel
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel
from perdure.infrastructure.providers.pricing import Bill, Price, listed_window
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.reply import ENDED_EARLY, Reader, Reply, origin, tool_use
from perdure.infrastructure.providers.transcript import from_origin
from perdure.kernel.core.content import (
    ChatMessage,
    ContentBlock,
    File,
    Image,
    ProviderPart,
    Reasoning,
    Text,
    ToolResult,
    ToolUse,
)
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.core.options import Duration
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import ForeignModel, GenerationOptions, StopReason

__all__ = ["PydanticAIModel"]

STOPS = {"length": StopReason.LENGTH, "content_filter": StopReason.REFUSAL}
MAKER_FIELDS = ("provider_name", "canonical_system", "model_name")
"""What Pydantic AI reads from an earlier response, to tell whether its thinking may go back."""


class PydanticAIModel(StreamingModel):
    """A model of Pydantic AI's. An agent takes one as it is, so this is needed only for its arguments."""

    _provider = "pydantic-ai"
    _package = "pydantic_ai"
    _parts_refused = re.compile(
        "|".join(
            each._parts_refused.pattern for each in (AnthropicModel, OpenAIModel, OpenAICompatibleModel)
        ),
        re.IGNORECASE,
    )
    _label = OpenAICompatibleModel._label
    _max_images = AnthropicModel._max_images  # the lowest that we know of
    _is_loaded = False

    def __init__(
        self,
        model: ForeignModel,
        *,
        price: Price | None = None,
        context_window: int | None = None,
        timeout: Duration = 600,
    ) -> None:
        if not isinstance(model, ForeignModel):
            raise ConfigError(f"PydanticAIModel was given {type(model).__name__}. Give a Pydantic AI model.")
        self._model = cast(Any, model)
        name = self._model.model_name
        super().__init__(name, client=model, price=price, context_window=context_window, timeout=timeout)
        self.qualified_name = f"{self._model.system}:{name}"

    def _endpoint_of(self, client: Any) -> Endpoint:
        return endpoint_of(getattr(client, "client", None), client.base_url)

    @property
    def provider(self) -> str:
        """The provider's name, as Pydantic AI gives it."""
        return str(self._model.system)

    @property
    def extra_bodies(self) -> list[Any]:
        """What the model's own settings add to each request's body."""
        return [(self._model.settings or {}).get("extra_body")]

    @cached_property
    def context_window(self) -> int | None:
        """The model's own window in tokens, or else the listed one, or None."""
        return self._model.context_window or listed_window(self.name, self._seller())

    async def prepare(self) -> None:
        """Import Pydantic AI in a thread, so that the first call does not hold up the event loop."""
        # Once for the process, as the runtime makes one of these for each call.
        if not PydanticAIModel._is_loaded:
            await asyncio.to_thread(load, "pydantic_ai.direct")
            PydanticAIModel._is_loaded = True

    def _client(self, sdk: Any, **settings: Any) -> NoReturn:
        raise NotImplementedError("The model brings its own.")

    def _seller(self) -> Mapping[str, str]:
        return {"provider_id": self._model.system}

    def _enforceable(self, schema: Mapping[str, Any], *, with_tools: bool) -> schemas.Schema | None:
        # Many servers hold the whole reply to the schema, which leaves no way to call a tool.
        with suppress(NotImplementedError):  # a model that stands for several has no profile
            if not with_tools and self._model.profile.get("supports_json_schema_output"):
                return schemas.strict(schema, require_all=True)
        return None

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        options = prompt.options
        own = self._model.settings or {}
        settings = present(
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            thinking=False if options.effort == "none" else options.effort,
            cache=options.cache and own.get("cache", True),
            # Or its SDK's tries would multiply the engine's.
            max_retries=None if "max_retries" in self._model.unsupported_settings else 0,
        )
        tools = [
            present(name=tool.name, description=tool.description, parameters_json_schema=tool.schema)
            for tool in prompt.tools
        ]
        return {
            "model": None,
            "stream": None,
            "call": {"system": prompt.system, "tools": tools, "schema": prompt.schema, "settings": settings},
            "messages": prompt.encoder.thread(prompt.transcript.messages, messages_as_json),
        }

    def _reader(self, options: GenerationOptions) -> "_Reader":
        return _Reader()

    async def _stream(self, body: bytes, reader: Reader, on_text: Callable[[str], None]) -> Reply:
        from pydantic_ai.exceptions import AgentRunError, FallbackExceptionGroup, UserError

        arguments = self._arguments(json.loads(body))
        try:
            async with asyncio.timeout(self._timeout) as deadline:

                def on_event(event: Any) -> None:
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)
                    if text := reader.feed(event):
                        on_text(text)

                await self._request(arguments, on_event)
        except TimeoutError:
            raise unavailable(f"gave no whole reply: it was silent for {self._timeout:g} s") from None
        except (AgentRunError, FallbackExceptionGroup, UserError) as error:
            raise failure_of(error) from None
        return reader.finish()

    def _arguments(self, body: dict[str, Any]) -> dict[str, Any]:
        """Those of Pydantic AI's `model_request`."""
        from pydantic_ai.messages import InstructionPart, ModelMessagesTypeAdapter
        from pydantic_ai.models import ModelRequestParameters
        from pydantic_ai.output import OutputObjectDefinition
        from pydantic_ai.tools import ToolDefinition

        call = body.pop("call")
        messages = ModelMessagesTypeAdapter.validate_json(json.dumps(body.pop("messages")))
        settings = call["settings"]
        if body:  # what is left is the options' `extra`
            settings["extra_body"] = {**(self._model.settings or {}).get("extra_body", {}), **body}
        parameters = ModelRequestParameters(
            function_tools=[ToolDefinition(**tool) for tool in call["tools"]],
            instruction_parts=[InstructionPart(call["system"])] if call["system"] else [],
        )
        if call["schema"]:
            output = OutputObjectDefinition(call["schema"], name="answer", strict=True)
            parameters = replace(parameters, output_mode="native", output_object=output)
        return {
            "messages": messages,
            "model_settings": settings,
            "model_request_parameters": parameters,
            "instrument": False,  # the runtime traces model calls
        }

    async def _request(self, arguments: dict[str, Any], on_event: Callable[[Any], None]) -> None:
        """Pass on each event of the stream, if the model can stream, and then the whole response."""
        from pydantic_ai.direct import model_request, model_request_stream

        model = self._model
        response = await streamed(model, partial(model_request_stream, model, **arguments), on_event)
        on_event(response or await model_request(model, **arguments))


async def streamed(model: Any, open_stream: Callable[[], Any], on_event: Callable[[Any], None]) -> Any:
    """The response, after passing on each event of its stream. None if the model cannot stream."""
    # A FunctionModel that cannot stream fails an assertion, where others raise NotImplementedError.
    if not all(getattr(each, "stream_function", True) for each in getattr(model, "models", [model])):
        return None
    stream = None
    try:
        async with open_stream() as stream:
            async for event in stream:
                on_event(event)
    except NotImplementedError:
        if stream is not None:
            raise
        return None
    response = stream.get()
    # In Chat Completions, Pydantic AI makes up a "stop" for a stream that broke off.
    if response.finish_reason == "stop" and not getattr(stream, "_has_finish_reason", True):
        raise unavailable(ENDED_EARLY)
    return response


def stop_of(response: Any) -> StopReason:
    """Why the response has ended. Raises `ModelError` if it broke off."""
    if response.state == "suspended":
        return StopReason.PAUSE
    stop = STOPS.get(response.finish_reason, StopReason.END)
    if response.finish_reason == "error" or (stop is StopReason.END and response.state != "complete"):
        raise unavailable(ENDED_EARLY)
    return stop


def text_of(event: Any) -> str:
    """What an event of a stream adds to the reply's text."""
    match getattr(event, "event_kind", None):
        case "part_start" if event.part.part_kind == "text":
            return str(event.part.content)
        case "part_delta" if event.delta.part_delta_kind == "text":
            return str(event.delta.content_delta)
    return ""


def messages_as_json(messages: Sequence[ChatMessage]) -> Iterator[dict[str, Any]]:
    """The thread in Pydantic AI's JSON. A reply's results and the user's next words share one request."""
    parts: list[dict[str, Any]] = []
    for message in messages:
        if message.role == "assistant":
            if parts:
                yield {"kind": "request", "parts": parts}
                parts = []
            makers = filter(None, ((from_origin(block) or {}).get("maker") for block in message.blocks))
            yield {"kind": "response", "parts": [*map(_reply_part, message.blocks)], **next(makers, {})}
        elif message.role == "user":
            parts.append({"part_kind": "user-prompt", "content": _content(message.blocks)})
        else:
            parts += (_result(block) for block in message.blocks if isinstance(block, ToolResult))
    if parts:
        yield {"kind": "request", "parts": parts}


def _reply_part(block: ContentBlock) -> dict[str, Any]:
    part: dict[str, Any] = (from_origin(block) or {}).get("part", {})
    match block:
        case Text():
            return part | {"part_kind": "text", "content": block.text}
        case Reasoning():
            return part | {"part_kind": "thinking", "content": block.text}
        case ToolUse():
            arguments = block.raw if block.arguments is None else block.arguments
            call = {"tool_name": block.name, "args": arguments, "tool_call_id": block.id}
            return part | {"part_kind": "tool-call", **call}
    return part


def _result(result: ToolResult) -> dict[str, Any]:
    return {
        "part_kind": "tool-return",
        "tool_name": sanitize.name(result.name),
        "tool_call_id": result.call_id,
        "content": _content(result.content),
        "outcome": "failed" if result.is_error else "success",
    }


def _content(blocks: Sequence[ContentBlock]) -> str | list[Any]:
    texts = [block.text for block in blocks if isinstance(block, Text)]
    if len(texts) == len(blocks):
        return "\n\n".join(texts)  # servers of text-only models may take nothing but a string
    return [
        block.text
        if isinstance(block, Text)
        else {"kind": "binary", "media_type": block.media_type, "data": sanitize.encoded(block)}
        for block in blocks
        if isinstance(block, Text | Image | File)
    ]


class _Reader:
    """Takes the events of Pydantic AI's stream, and last its `ModelResponse`."""

    def __init__(self) -> None:
        self._response: Any = None

    def feed(self, event: Any) -> str:
        if not hasattr(event, "event_kind"):
            self._response = event
        return text_of(event)

    def finish(self) -> Reply:
        from pydantic_ai.messages import ModelMessagesTypeAdapter

        response = self._response
        stop = stop_of(response)
        if stop is StopReason.PAUSE:
            raise ModelError(
                "suspended its reply, which Perdure cannot take up. Turn its background mode off."
            )
        dumped = ModelMessagesTypeAdapter.dump_python([response], mode="json")[0]
        maker = present(**{name: dumped[name] for name in MAKER_FIELDS})
        blocks = [block_of(part, maker, whole=stop is StopReason.END) for part in dumped["parts"]]
        return Reply(blocks, stop, bill_of(response), response.model_name or "")


def block_of(part: dict[str, Any], maker: dict[str, Any], *, whole: bool) -> ContentBlock:
    def bound(*without: str) -> dict[str, Any]:
        rest = {key: value for key, value in part.items() if key not in without and value is not None}
        return {"part": rest, "maker": maker}

    match part["part_kind"]:
        case "text":
            return Text(part["content"], origin(bound=bound("part_kind", "content")))
        case "thinking":
            # Thinking that was cut off may lack its signature.
            return Reasoning(part["content"], origin(bound=bound("part_kind", "content") if whole else None))
        case "tool-call":
            rest = bound("part_kind", "tool_name", "args", "tool_call_id")
            source = origin(id=part["tool_call_id"], bound=rest)
            return tool_use(part["tool_name"], part["args"], whole=whole, origin=source)
    return ProviderPart(origin(bound=bound()))


def bill_of(response: Any) -> Bill | None:
    counts = response.usage
    if not (counts.input_tokens or counts.output_tokens):
        return None
    cost = counts.cost
    if cost is None:
        with suppress(LookupError, ValueError):
            cost = response.cost().total_price
    usage = Usage(
        counts.input_tokens, counts.output_tokens, counts.cache_read_tokens, counts.cache_write_tokens
    )
    return Bill(usage, cost=None if cost is None else float(cost))


def failure_of(error: BaseException) -> ModelError:
    """Pydantic AI's error, with our code for it."""
    from pydantic_ai import exceptions as theirs

    if isinstance(error, BaseExceptionGroup):  # each model of a FallbackModel failed
        return max(map(failure_of, error.exceptions), key=lambda each: each.retryable)
    said = " ".join(str(error).split()).rstrip(".")
    # These three it tells apart for more providers than we do.
    for kind, code in [
        (theirs.ModelQuotaExceededError, "quota_exhausted"),
        (theirs.ModelContextWindowExceededError, "context_overflow"),
        (theirs.ModelAuthenticationError, "model_auth"),
    ]:
        if isinstance(error, kind):
            return ModelError(f"failed: {said}. {ADVICE[code]}", code)
    match error:
        case theirs.ModelHTTPError():
            return rejected(error.body or said, error.status_code, error.headers)
        case theirs.ModelRateLimitError():
            message = f"failed: {said}. {ADVICE['rate_limited']}"
            return ModelError(message, "rate_limited", retryable=True, retry_after=error.retry_after)
        case theirs.ModelConnectionError():
            return unavailable(f"gave no whole reply: {said}", reached=error.phase != "connect")
        case (
            theirs.ModelUnavailableError()
            | theirs.ModelServerError()
            | theirs.ModelRequestTimeout()
            | theirs.ModelEmptyResponseError()
            | theirs.ModelInvalidResponseError()
        ):
            return unavailable(f"gave no whole reply: {said}")
        case theirs.ModelAPIError() if error.in_stream and error.body:
            return rejected(error.body)
    return ModelError(f"failed: {said}. {ADVICE['model_error']}")
