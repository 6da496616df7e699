"""Models that need no provider."""

import dataclasses
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Protocol

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure.agents.allocator import message_tokens, text_tokens, tool_tokens
from perdure.kernel.core.content import ChatMessage, ContentBlock, Text, ToolUse
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMRequest, LLMResponse


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Reply = str | ToolUse | Sequence[str | ToolUse] | BaseModel | _Dataclass | dict[str, Any] | LLMResponse
"""An answer, which may be typed, a call, or several calls. An `LLMResponse` also sets the stop reason."""


def call(name: str, /, **arguments: Any) -> ToolUse:
    """A reply that calls a tool."""
    return ToolUse(name, arguments)


class FunctionModel:
    """Replies with what a function, sync or async, makes of the thread's messages.

    Each call is free and counts one token a message and one a word of its reply, unless `usage` is given.
    With a `context_window` it refuses longer requests. It writes summaries itself, without `fn`.
    """

    def __init__(
        self,
        fn: Callable[[Sequence[ChatMessage]], Reply | Awaitable[Reply]],
        *,
        usage: Usage | None = None,
        context_window: int | None = None,
    ) -> None:
        self._fn = fn
        self._usage = usage
        self.context_window = context_window

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        """Give the next reply, and stream its words. A request for a summary is answered for you.

        Raises `ModelError` for a request that is over `context_window`.
        """
        if self.context_window and _tokens(request) > self.context_window:
            raise ModelError(f"The request is over {self.context_window:,} tokens.", "context_overflow")
        reply = _summary(request.messages[-1].text) if request.summarizing else self._fn(request.messages)
        if not isinstance(reply, (str, ToolUse)) and inspect.isawaitable(reply):
            reply = await reply
        blocks = reply.blocks if isinstance(reply, LLMResponse) else _blocks(reply)
        words = [word for block in blocks if isinstance(block, Text) for word in _words(block.text)]
        for word in words:
            on_text(word)
        if isinstance(reply, LLMResponse):
            return reply
        return LLMResponse(
            blocks, usage=self._usage or Usage(len(request.messages), len(words) or 1), model="scripted"
        )


class ScriptedModel(FunctionModel):
    """Gives reply N when it is shown N assistant messages, so it keeps its place across processes."""

    def __init__(
        self, replies: Sequence[Reply], *, usage: Usage | None = None, context_window: int | None = None
    ) -> None:
        super().__init__(self._next, usage=usage, context_window=context_window)
        self._replies = [replies] if isinstance(replies, str) else list(replies)

    def _next(self, messages: Sequence[ChatMessage]) -> Reply:
        given = sum(message.role == "assistant" for message in messages) + _summarized(messages[0].text)
        if given >= len(self._replies):
            raise ModelError(
                f"The thread needs reply number {given + 1}, and the script has only {len(self._replies)}. "
                "Add one, or use a new thread."
            )
        return self._replies[given]


def _tokens(request: LLMRequest) -> int:
    fixed = text_tokens(request.system) + sum(map(tool_tokens, request.tools))
    return fixed + sum(map(message_tokens, request.messages))


def _summary(transcript: str) -> str:
    """A summary that says how many replies it stands for, so that a script keeps its place."""
    replies = len(re.findall("^assistant:", transcript, re.MULTILINE))
    return f"({_summarized(transcript) + replies} scripted replies)"


def _summarized(text: str) -> int:
    """How many replies a summary from `_summary` stands for, or 0 if the text does not begin with one."""
    found = re.search(r"\((\d+) scripted replies\)", text[:100])
    return int(found[1]) if found else 0


def _blocks(reply: Any) -> tuple[ContentBlock, ...]:
    if isinstance(reply, (str, ToolUse)):
        return (Text(reply) if isinstance(reply, str) else reply,)
    if isinstance(reply, BaseModel):
        reply = reply.model_dump_json(by_alias=True)
    elif isinstance(reply, dict) or (dataclasses.is_dataclass(reply) and not isinstance(reply, ContentBlock)):
        reply = json.dumps(reply, default=to_jsonable_python)
    parts = reply if isinstance(reply, list | tuple) else [reply]
    if not all(isinstance(part, str | ToolUse) for part in parts):
        raise ModelError(
            f"A scripted reply is {reply!r}. Give a string, a call(...), a list of calls, "
            "or for a typed answer a dict, a dataclass or a pydantic model."
        )
    return tuple(Text(part) if isinstance(part, str) else part for part in parts)


def _words(text: str) -> list[str]:
    """The pieces that are streamed: up to 1,000 words and then the rest, so a long reply stays quick."""
    *most, last = text.split(" ", 1000)
    return [*(word + " " for word in most), last]
