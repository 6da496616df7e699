"""Chat Completions, as Ollama, vLLM, llama.cpp, Gemini and many others speak it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from perdure.infrastructure.providers import inline_thinking, sanitize, schemas
from perdure.infrastructure.providers.endpoint import Variables
from perdure.infrastructure.providers.errors import rejected, unavailable
from perdure.infrastructure.providers.model import StreamingModel, present
from perdure.infrastructure.providers.openai import arguments_text, result_text
from perdure.infrastructure.providers.pricing import Bill, Price
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.reply import ENDED_EARLY, Reply, as_text, json_object, origin, tool_use
from perdure.infrastructure.providers.transcript import from_origin
from perdure.kernel.core.content import ChatMessage, ContentBlock, File, Image, Reasoning, Text, ToolResult
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, StopReason

__all__ = ["OpenAICompatibleModel", "Price"]

STOPS = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn"), StopReason.END),
    **dict.fromkeys(("length", "max_tokens", "model_length"), StopReason.LENGTH),
    "content_filter": StopReason.REFUSAL,
}
REASONING_FIELDS = ("reasoning_content", "reasoning")
DETAIL_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary"}
# These models' templates put the opening <think> in the prompt.
STARTS_THINKING = re.compile(r"deepseek.?r1|qwq|thinking", re.IGNORECASE)
# Gemini refuses a step whose first call has no signature, and takes this one for a call that it did not make.
STAND_IN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAICompatibleModel(StreamingModel):
    """A model on any Chat Completions server.

    The base URL defaults to OPENAI_COMPATIBLE_BASE_URL, and the key, if any, to OPENAI_COMPATIBLE_API_KEY.
    """

    _provider = "openai-compatible"
    _package = "openai"
    _client_classes = ("AsyncOpenAI",)
    _path = "/chat/completions"
    _variables = Variables("OPENAI_COMPATIBLE_BASE_URL", ("OPENAI_COMPATIBLE_API_KEY",))
    _parts_refused = re.compile(r"thought.signature", re.IGNORECASE)
    # Some models' templates read the tool's name out of an id such as "functions.search:0".
    _label = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
    _follows_references = False
    _started_thinking = False
    """True once a reply of this model has closed thinking that it never opened."""

    def _client(self, sdk: Any, **settings: Any) -> Any:
        return sdk.AsyncOpenAI(**settings)

    def _seller(self) -> Mapping[str, str]:
        if self._reseller:
            return super()._seller()
        # The same weights cost something else on every server, so the name alone gives no price.
        return {"provider_api_url": self._endpoint.url}

    def _enforceable(self, schema: Mapping[str, Any], *, with_tools: bool) -> schemas.Schema | None:
        # These servers hold the whole reply to the schema, which leaves no way to call a tool.
        return None if with_tools else schemas.strict(schema, require_all=True)

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        system = [{"role": "system", "content": prompt.system}] if prompt.system else []
        # Behind an alias, Gemini shows itself only by refusing.
        is_gemini = "gemini" in self.name.lower() or prompt.transcript.was_refused
        render = _signed_messages if is_gemini else _messages
        output = {"name": "answer", "strict": True, "schema": prompt.schema}
        return {
            "stream_options": {"include_usage": True},
            # Ollama ignores the newer max_completion_tokens.
            "max_tokens": prompt.options.max_tokens,
            "temperature": prompt.options.temperature,
            "reasoning_effort": prompt.options.effort,
            "response_format": {"type": "json_schema", "json_schema": output} if prompt.schema else None,
            "tools": [
                {
                    "type": "function",
                    "function": present(name=tool.name, description=tool.description, parameters=tool.schema),
                }
                for tool in prompt.tools
            ],
            "messages": prompt.encoder.thread(prompt.transcript.messages, render, opening=system),
        }

    def _reader(self, options: GenerationOptions) -> "_Reader":
        def remember() -> None:
            self._started_thinking = True

        may_start_thinking = self._started_thinking or bool(STARTS_THINKING.search(self.name))
        return _Reader(may_start_thinking, remember, self._charged)

    def _charged(self, usage: Mapping[str, Any]) -> float | None:
        """The cost that a reply's `usage` reports. The format has no field for it, nor a currency."""
        return None


def _messages(messages: Sequence[ChatMessage]) -> Iterator[dict[str, Any]]:
    for from_model, group in groupby(messages, lambda message: message.role == "assistant"):
        if from_model:
            yield from map(_assistant, group)
            continue
        # A tool message holds only text, so a result's images and files follow as the user's.
        from_user: list[ContentBlock] = []
        for block in (block for message in group for block in message.blocks):
            if not isinstance(block, ToolResult):
                from_user.append(block)
                continue
            if media := [part for part in block.content if not isinstance(part, Text)]:
                from_user += [Text(f"Attached to the result of call {block.call_id}:"), *media]
            text = result_text(block) or "(attached below)"
            yield {"role": "tool", "tool_call_id": block.call_id, "content": text}
        if from_user:
            yield {"role": "user", "content": _user_content(from_user)}


def _signed_messages(messages: Sequence[ChatMessage]) -> Iterator[dict[str, Any]]:
    for message in _messages(messages):
        for first in message.get("tool_calls", ())[:1]:
            first.setdefault("extra_content", STAND_IN_SIGNATURE)
        yield message


def _assistant(message: ChatMessage) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_text(call)},
        }
        | (from_origin(call) or {})
        for call in message.calls
    ]
    reasoning: dict[str, Any] = {}
    for block in message.blocks:
        if isinstance(block, Reasoning):
            bound = from_origin(block)
            reasoning |= {bound["field"]: block.text} if "field" in bound else {}
            reasoning |= present(reasoning_details=bound.get("details"))
    # Some templates fail on a null content.
    return {"role": "assistant", "content": message.text} | reasoning | present(tool_calls=calls)


def _user_content(blocks: Sequence[ContentBlock]) -> str | list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for block in blocks:
        if isinstance(block, Image):
            parts.append({"type": "image_url", "image_url": {"url": sanitize.data_url(block)}})
        elif isinstance(block, File):
            parts.append(
                {"type": "file", "file": {"filename": block.name, "file_data": sanitize.data_url(block)}}
            )
        elif isinstance(block, Text):
            parts.append({"type": "text", "text": block.text})
    # Servers of text-only models may take nothing but a string.
    return "\n\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _whole_details(fragments: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter's `reasoning_details`. A text comes in pieces, and its signature is for the whole."""
    details: list[dict[str, Any]] = []
    for fragment in fragments:
        last = details[-1] if details else {}
        field = DETAIL_TEXTS.get(fragment.get("type", ""))
        is_same = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if field and is_same and not last.get("signature"):
            last |= present(**fragment) | {field: (last.get(field) or "") + (fragment.get(field) or "")}
        else:
            details.append(dict(fragment))
    return details


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra_content: object = None

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether this fragment begins another call, on a server that omits or repeats indexes and ids."""
        if not (name and self.name):
            return False
        if name != self.name or (id and self.id and id != self.id):
            return True
        return bool(arguments.strip()) and json_object(self.arguments) is not None


class _Reader:
    """Builds a `Reply` from the chunks of a Chat Completions stream."""

    def __init__(
        self,
        may_start_thinking: bool,
        on_unopened_thinking: Callable[[], None],
        charged: Callable[[Mapping[str, Any]], float | None],
    ) -> None:
        self._charged = charged
        self._answer = inline_thinking.AnswerStream(may_start_thinking)
        self._on_unopened_thinking = on_unopened_thinking
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._details: list[dict[str, Any]] = []
        self._calls: list[_Call] = []
        self._open: dict[int | None, _Call] = {}
        self._counts: dict[str, Any] = {}
        self._finish = ""
        self._model = ""
        self._refused = False

    def feed(self, event: dict[str, Any]) -> str:
        if event.get("object") == "error":
            raise rejected(event)
        self._model = event.get("model") or self._model
        self._counts = event.get("usage") or self._counts
        # The chunk with the usage has no choices.
        choice = (event.get("choices") or [{}])[0]
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("delta") or {}
        # A server between the old name and the new sends the same text under both.
        if field := next((field for field in REASONING_FIELDS if delta.get(field)), None):
            self._reasoning_field = field
            self._reasoning.append(delta[field])
            self._answer.may_start_thinking = False  # this server separates it
        if "reasoning_details" in delta:
            self._details += delta["reasoning_details"] or ()
        for fragment in delta.get("tool_calls") or ():
            self._extend(fragment)
        self._refused = self._refused or bool(delta.get("refusal"))
        text = delta.get("content") or delta.get("refusal") or ""
        if not isinstance(text, str):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        self._text.append(text)
        return self._answer.feed(text)

    def finish(self) -> Reply:
        if not self._finish:
            raise unavailable(ENDED_EARLY)
        stop = StopReason.REFUSAL if self._refused else STOPS.get(self._finish.lower().partition(":")[0])
        if stop is None:
            raise unavailable(f"stopped with {self._finish}, so its reply was discarded")
        blocks: list[ContentBlock] = []
        if bound := present(field=self._reasoning_field, details=_whole_details(self._details)):
            blocks.append(Reasoning("".join(self._reasoning), origin(bound=bound)))
        text = "".join(self._text)
        thinking, answer = inline_thinking.split(text, may_lack_opening=not self._reasoning)
        if thinking:
            blocks.append(Reasoning(thinking))
            if not text.lstrip().startswith(inline_thinking.OPEN):
                self._on_unopened_thinking()
        if answer:
            blocks.append(Text(answer))
        for call in self._calls:
            source = origin(id=call.id, bound=present(extra_content=call.extra_content))
            blocks.append(tool_use(call.name, call.arguments, whole=stop is StopReason.END, origin=source))
        return Reply(blocks, stop, self._bill(), self._model)

    def _extend(self, fragment: dict[str, Any]) -> None:
        function = fragment.get("function") or {}
        id = fragment.get("id") or ""
        name = function.get("name") or ""
        arguments = as_text(function.get("arguments"))
        index = fragment.get("index")
        call = self._open.get(index) or (self._calls[-1] if index is None and self._calls else None)
        if call is None or call.is_followed_by(id, name, arguments):
            call = _Call()
            self._open[index] = call
            self._calls.append(call)
        call.id = call.id or id
        call.name = call.name or name
        call.arguments += arguments
        call.extra_content = fragment.get("extra_content") or call.extra_content

    def _bill(self) -> Bill | None:
        counts = self._counts
        prompt = int(counts.get("prompt_tokens") or 0)
        completion = int(counts.get("completion_tokens") or 0)
        if not (prompt or completion):
            return None
        # Gemini bills thinking as output, but counts it only in the total.
        output = max(completion, int(counts.get("total_tokens") or 0) - prompt)
        cache = counts.get("prompt_tokens_details") or {}
        read, written = (int(cache.get(key) or 0) for key in ("cached_tokens", "cache_write_tokens"))
        return Bill(Usage(prompt, output, read, written), cost=self._charged(counts))
