"""One call of a model, in whatever wire format.

A request becomes a `Prompt` that holds only what this provider accepts. A subclass writes that as a body, and
its `Reader` builds the reply from the stream. Invariants:

- A reply counts only if its stream reached the format's own end, so a tool is never called with arguments
  that were cut off.
- Every failure of the server is a `ModelError` without secrets. Retrying is left to the engine, which logs
  each attempt.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from perdure.infrastructure.providers import sanitize, schemas
from perdure.infrastructure.providers.errors import unavailable
from perdure.infrastructure.providers.pricing import listed_cost
from perdure.infrastructure.providers.prompt import Prompt, beginning, offered_tools
from perdure.infrastructure.providers.refusals import MAX_IMAGES, generate_with_attachments
from perdure.infrastructure.providers.reply import Decoder, Reader, Reply, without_repeated_calls
from perdure.infrastructure.providers.served_model import ServedModel
from perdure.infrastructure.providers.server_events import EventDecoder
from perdure.infrastructure.providers.transcript import Transcript
from perdure.kernel.core.content import ToolUse
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec

MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError)
"""What an event of the wrong shape raises. That is the server's failure, and no crash of ours."""
SCHEMA_REFUSED = re.compile(r"schema|grammar|(response_|output_config\.|output |text\.)format", re.IGNORECASE)


class StreamingModel(ServedModel):
    """What the wire formats share. A subclass writes the request's body and reads the events."""

    _path: str
    _parts_refused: ClassVar[re.Pattern[str]]
    """Matches the provider's refusal of the parts that it made earlier."""
    _label: ClassVar[re.Pattern[str]] = sanitize.NAME
    """Matches the ids of tool calls that the provider accepts."""
    _follows_references: ClassVar[bool] = True
    """Whether the provider resolves `$ref` in a tool's schema."""
    _max_images: ClassVar[int] = MAX_IMAGES
    _parts_suit_every_model: ClassVar[bool] = False
    """Whether one model's signed parts, such as its thinking, may be sent to the provider's other models."""

    @cached_property
    def _memo_key(self) -> tuple[Any, ...]:
        return type(self), self.name, self._endpoint.url

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        """Make one attempt, and pass the reply's text to `on_text` as it arrives. Raises `ModelError`."""
        model = f"{self.qualified_name} at {self.server_url}"
        return await generate_with_attachments(self._generate, model, request, on_text, self._max_images)

    async def _generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        return await self._explained(self._generate_with_fallbacks(request, on_text))

    @abstractmethod
    def _body(self, prompt: Prompt) -> dict[str, Any]:
        """The request, in which None and empty values stand for fields to leave out."""

    @abstractmethod
    def _reader(self, options: GenerationOptions) -> Reader: ...

    @abstractmethod
    def _enforceable(self, schema: Mapping[str, Any], *, with_tools: bool) -> schemas.Schema | None:
        """The output's schema as the provider can enforce it, if it can."""

    def _decoder(self) -> Decoder:
        return EventDecoder()

    async def _generate_with_fallbacks(
        self, request: LLMRequest, on_text: Callable[[str], None]
    ) -> LLMResponse:
        """Call the model, and call again without the earlier parts or the schema if it refuses those.

        The engine's retries could not help there, because they would send the same bytes.
        """
        afresh = False
        enforce = True
        sent_text = False

        def send_text(text: str) -> None:
            nonlocal sent_text
            sent_text = True
            on_text(text)

        # Taken out while it is in use, as middleware may make two requests at once.
        prompt = request.memo.pop(self._memo_key, None)
        if prompt and prompt.can_extend_to(request):
            prompt.transcript.extend_to(request.messages)
        else:
            prompt = self._prompt(request, afresh=afresh, enforce=enforce)
        body = self._encode(prompt)
        while True:
            try:
                reply = await self._stream(body, self._reader(request.options), send_text)
                if enforce and not afresh:
                    request.memo[self._memo_key] = prompt
                return self._response(reply, request, prompt)
            except ModelError as error:
                if sent_text or error.retryable or error.code != "model_error":
                    raise
                afresh = afresh or bool(self._parts_refused.search(str(error)))
                enforce = enforce and not SCHEMA_REFUSED.search(str(error))
                prompt = self._prompt(request, afresh=afresh, enforce=enforce)
                refused = body
                body = self._encode(prompt)
                if body == refused:
                    raise

    def _prompt(self, request: LLMRequest, *, afresh: bool, enforce: bool) -> Prompt:
        tools = offered_tools(request.tools, self._provider, self._follows_references)
        system = sanitize.text(request.system) if request.system.strip() else ""
        schema = None
        # The loop states the schema in the instructions too, so one that is not enforced is still asked for.
        if enforce and request.output_schema is not None:
            schema = self._enforceable(request.output_schema, with_tools=bool(tools))
        model = "" if self._parts_suit_every_model else self.name
        entries = [definition(tool) or [tool.name, tool.description, tool.schema] for tool in tools]
        head = [model, system, schema, entries]
        # Two servers that speak one format are two providers.
        provider = f"{self._provider}@{self._endpoint.host}"
        transcript = Transcript(
            provider, head, self._label, afresh=afresh, stand_ins=schemas.stand_ins(tools)
        )
        transcript.extend_to(request.messages)
        return Prompt(system, tools, schema, transcript, request.options, beginning(request))

    def _encode(self, prompt: Prompt) -> bytes:
        body = _merged(
            present(**{"model": self.name, "stream": True} | self._body(prompt)), prompt.options.extra
        )
        try:
            return prompt.encoder.encode(body)
        except (TypeError, ValueError) as error:
            raise ModelError(f"cannot be sent its options: {error}. Give only JSON values.") from None

    async def _stream(self, body: bytes, reader: Reader, on_text: Callable[[str], None]) -> Reply:
        decoder = self._decoder()
        async with (
            self._authorized(self._path, body) as options,
            aclosing(self._connection.stream(self._path, body, options, lambda: decoder.is_done)) as chunks,
        ):
            async for chunk in chunks:
                texts: list[str] = []
                try:
                    for event in decoder.feed(chunk):
                        texts.append(reader.feed(event))
                except MISSHAPEN as error:
                    raise _unreadable(error) from None
                finally:  # also before an error event, as what has been written is paid for
                    if text := "".join(texts):
                        on_text(text)
        try:
            return reader.finish()
        except MISSHAPEN as error:
            raise _unreadable(error) from None

    def _response(self, reply: Reply, request: LLMRequest, prompt: Prompt) -> LLMResponse:
        blocks = (
            schemas.with_real_names(block, request.tools, prompt.tools)
            if isinstance(block, ToolUse)
            else block
            for block in without_repeated_calls(reply.blocks)
        )
        usage = replace(reply.bill.usage if reply.bill else Usage(), cost=self._cost(reply))
        offered = {definition(tool)["type"]: tool.name for tool in prompt.tools if tool.hosted}
        used = (
            next((offered[full] for full in offered if full.startswith(kind)), "") for kind in reply.hosted
        )
        stamped = tuple(map(prompt.transcript.stamp, blocks))
        return LLMResponse(
            stamped, reply.stop, usage, reply.model or self.name, hosted=tuple(filter(None, used))
        )

    def _cost(self, reply: Reply) -> float | None:
        if reply.bill is None:
            return 0.0 if self.price and self.price.free else None
        if self.price:
            return self.price.of(reply.bill.usage)
        if reply.bill.cost is not None:
            return reply.bill.cost
        costs = (listed_cost(reply.bill, name, self._seller()) for name in self._priced_as(reply) if name)
        return next((cost for cost in costs if cost is not None), None)

    def _priced_as(self, reply: Reply) -> tuple[str, str]:
        """The names to look for in the price list, in order."""
        # The reply names the model behind an alias, though sometimes by a date too new to be listed.
        return reply.model, self.name


def definition(tool: ToolSpec) -> dict[str, Any]:
    """A copy of the provider's own entry for an offered tool. An ordinary tool has an empty one."""
    return dict(sanitize.data(tool.native.data)) if tool.native else {}


def present(**fields: Any) -> dict[str, Any]:
    """The fields that have a value. Zero and False are values."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(body)
    for key, value in extra.items():
        ours = merged.get(key)
        merged[key] = (
            _merged(ours if isinstance(ours, dict) else {}, value) if isinstance(value, Mapping) else value
        )
    return merged


def _unreadable(error: Exception) -> ModelError:
    return unavailable(f"sent an event that cannot be read ({error!r})")
