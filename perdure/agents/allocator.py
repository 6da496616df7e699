"""Fits tools, context blocks and history into a model's window. Nothing here does I/O.

A thread outgrows any window, and a provider refuses a request that is too long. Sizes are estimated from
bytes, since each provider has its own tokenizer. Long results are cut, and the oldest messages give way to a
summary. Between summaries each request begins with the one before, because providers cache by prefix and bind
a model's thinking to it.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar, cast

from perdure.kernel.agent.extensions import ContextBlock
from perdure.kernel.core.content import (
    ChatMessage,
    ContentBlock,
    File,
    Image,
    Reasoning,
    Text,
    ToolResult,
    ToolUse,
)
from perdure.kernel.llm.client import LLMRequest
from perdure.kernel.tools.tool import ToolSpec

T = TypeVar("T")

BYTES_PER_TOKEN = 3
"""Prose takes about 4, and JSON and most other scripts about 3. A provider's refusal corrects the rest."""

IMAGE_TOKENS = 1600
"""About what providers charge for an image at the largest size that they keep."""
FRAMING_TOKENS = 4
"""What a provider adds round each message for its role."""
SHORTEST_CUT = 80
"""The fewest tokens shown of a result: `CUT_NOTE_TOKENS`, and a line of the result itself."""
CUT_NOTE_TOKENS = 50
"""The note that ends a cut result, with the call's id and the offset."""
BLOCK_TAG_TOKENS = 10
"""The tags round a context block."""
FILE_BYTES_PER_TOKEN = 200
"""A rough rate for a PDF, most of whose bytes are fonts and pictures."""
READ_ON = "read_result"
"""The built-in tool with which a model reads the rest of a result that was cut."""


def text_tokens(text: str) -> int:
    return -(-(len(text) if text.isascii() else len(text.encode("utf-8", "replace"))) // BYTES_PER_TOKEN)


def _block_tokens(block: ContentBlock) -> int:
    if isinstance(block, (Text, Reasoning)):
        return text_tokens(block.text)
    if isinstance(block, ToolUse):
        return text_tokens(f"{block.name}{block.arguments}{block.raw}")
    if isinstance(block, ToolResult):
        return sum(map(_block_tokens, block.shown))
    if isinstance(block, File):
        return (
            len(block.data) // BYTES_PER_TOKEN
            if block.media_type.startswith("text/")
            else max(IMAGE_TOKENS, len(block.data) // FILE_BYTES_PER_TOKEN)
        )
    if isinstance(block, Image):
        return IMAGE_TOKENS
    # A provider's own block is mostly encrypted data, which is far longer than the text that it stands for.
    return text_tokens(str(block.origin.data)) // 4


def message_tokens(message: ChatMessage) -> int:
    return FRAMING_TOKENS + sum(map(_block_tokens, message.blocks))


def tool_tokens(spec: ToolSpec) -> int:
    return text_tokens(spec.name + spec.description + json.dumps(spec.schema, default=str))


def request_tokens(request: LLMRequest) -> int:
    messages = sum(map(message_tokens, request.messages))
    return text_tokens(request.system) + messages + sum(map(tool_tokens, request.tools))


def head(text: str, tokens: float) -> str:
    """As much of the text's beginning as fits in that many tokens."""
    size = max(0, int(tokens * BYTES_PER_TOKEN))
    return text[: len(text[:size].encode("utf-8", "replace")[:size].decode("utf-8", "ignore"))]


def reply_reserve(window: int, max_tokens: int | None) -> int:
    """The tokens kept free for the reply: 16,000 holds a long answer with its thinking.

    A small window keeps a fifth, and even a large `max_tokens` leaves half for the request.
    """
    return min(max_tokens, window // 2) if max_tokens else min(16_000, window // 5)


def _fit(items: Sequence[T], sizes: Sequence[int], room: float) -> tuple[list[T], list[T]]:
    kept: list[T] = []
    dropped: list[T] = []
    for item, size in zip(items, sizes, strict=True):
        if size <= room:
            kept.append(item)
            room -= size
        else:
            dropped.append(item)
    return kept, dropped


def fit_tools(specs: Sequence[ToolSpec], room: float) -> tuple[list[ToolSpec], list[ToolSpec]]:
    """The tools that fit, and the tools that do not. The first listed are served first."""
    return _fit(specs, [tool_tokens(each) for each in specs], room)


def fit_blocks(blocks: Sequence[ContextBlock], room: float) -> tuple[list[ContextBlock], list[ContextBlock]]:
    ranked = sorted(blocks, key=lambda block: -block.priority)
    return _fit(ranked, [text_tokens(each.name + each.text) + BLOCK_TAG_TOKENS for each in ranked], room)


class History:
    """The last summary and the messages since, as a model is shown them.

    How a message is shown depends only on those before it, so each request begins with the last one.
    `cut_for` is the room for which results are cut.
    """

    def __init__(self, room: float, result_limit: int, summary: ChatMessage | None, cut_for: float) -> None:
        self.room = room
        self._result_limit = result_limit
        self.cut_for = cut_for
        self.messages: list[ChatMessage] = []
        self.whole: list[ChatMessage] = []
        """The same messages, with no result cut."""
        self.tokens = 0
        self.cut: list[str] = []
        """The ids of the calls whose results are shown in part."""
        self._sizes: list[int] = []
        self._share = self.share(1)
        self._first = int(summary is not None)
        if summary:
            self.add(summary)

    def share(self, calls: int) -> float:
        """The tokens shown of each result, if a reply has this many calls. They share half the room."""
        return max(SHORTEST_CUT, min(self._result_limit, self.cut_for / 2 / calls))

    def add(self, message: ChatMessage) -> None:
        self.whole.append(message)
        size = message_tokens(message)
        if message.role == "assistant" and self.cut_for < math.inf:
            self._share = self.share(len(message.calls) or 1)
        elif size > self._share and message.role == "tool" and text_tokens(message.text) > self._share:
            result = cast(ToolResult, message.blocks[0])
            message = replace(message, blocks=(_cut(result, self._share),))
            size = message_tokens(message)
            self.cut.append(result.call_id)
        self.messages.append(message)
        self._sizes.append(size)
        self.tokens += size

    @property
    def least(self) -> int:
        """The tokens that no summary can take away."""
        return self._sizes[-1] if self.messages[-1].role == "user" else 0

    def to_summarize(self, most: float) -> list[ChatMessage]:
        """The oldest messages, with the last summary. Empty if no summary could get further than that one.

        The cut never parts a call from its results, and never takes a last message from the user. About
        a third of the room stays filled, so the next summary is some way off. A summary reads `most` tokens.
        """
        count = len(self.messages)
        before = [0, *accumulate(self._sizes)]
        ends = [end for end in range(self._first + 1, count) if self.messages[end].role != "tool"]
        # If the last reply and its results alone nearly fill the room, they are summarized too.
        too_long = not ends or self.tokens - before[ends[-1]] > self.room * 3 / 4
        if count > self._first and self.messages[-1].role != "user" and too_long:
            ends.append(count)
        if not ends:
            return []
        enough = next((end for end in ends if self.tokens - before[end] <= self.room / 3), ends[-1])
        # The model that summarizes has the same window, so a long backlog takes several summaries.
        end = max((end for end in ends if end <= enough and before[end] <= most), default=ends[0])
        if end < enough and before[end] < most / 3:  # too little to be worth a call of its own
            end = ends[ends.index(end) + 1]
        return self.messages[:end]


def excerpt(result: ToolResult, offset: int, tokens: float) -> str:
    """As much of a result as fits from `offset`, with a note on how to read the rest."""
    text = result.text
    shown = head(text[offset:], tokens - CUT_NOTE_TOKENS)
    if (end := offset + len(shown)) >= len(text):
        return shown
    more = f'{READ_ON}(id="{result.call_id}", offset={end})'
    return f"{shown}\n[Cut at character {end} of {len(text)}. For more: {more}]"


def _cut(result: ToolResult, tokens: float) -> ToolResult:
    others = (part for part in result.content if not isinstance(part, Text))
    return replace(result, content=(Text(excerpt(result, 0, tokens)), *others))
