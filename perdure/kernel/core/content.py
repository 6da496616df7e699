"""Messages between people, models and tools, in no provider's format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Origin:
    """Which provider made a block, and the fields that only it understands.

    `data` goes back unchanged to that provider and to no other.
    """

    provider: str
    data: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Text:
    """A block of text in a message. `origin` holds what only its provider understands."""

    text: str
    origin: Origin | None = None

    @staticmethod
    def _on_own_lines(texts: list[str]) -> str:
        """Join separate texts so that "12" and "5" cannot be read as "125"."""
        if len(texts) == 1:
            return texts[0]
        pieces: list[str] = []
        for text in filter(None, texts):
            if pieces and not (pieces[-1].endswith("\n") or text.startswith("\n")):
                pieces.append("\n")
            pieces.append(text)
        return "".join(pieces)


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a message or a tool's result: its bytes, and a type such as "image/png".

    `name` is that of its file. It is kept for people, and a model is not told it.
    """

    data: bytes = field(repr=False)
    media_type: str
    name: str = ""


@dataclass(frozen=True, slots=True)
class File:
    """A document in a message or a tool's result: its bytes, and a type such as "application/pdf"."""

    data: bytes = field(repr=False)
    media_type: str
    name: str = ""


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A model's thinking. `text` may be empty, as when the provider encrypts or redacts it."""

    text: str
    origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class ProviderPart:
    """A block that means something only to the provider that made it."""

    origin: Origin


@dataclass(frozen=True, slots=True)
class ToolUse:
    """A model's call of a tool.

    If the model's text was cut off or was no JSON object, `arguments` is None and `raw` keeps the text.
    The runtime sets `id`, which is unique in the thread and valid on every wire. A provider's own id
    is only a label, and belongs in `origin`.
    """

    name: str
    arguments: Mapping[str, Any] | None
    id: str = ""
    raw: str = ""
    origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The answer to the `ToolUse` with id `call_id`. `note` is the runtime's own remark on it."""

    call_id: str
    name: str
    content: tuple[Text | Image | File, ...]
    is_error: bool = False
    note: str = ""

    @property
    def text(self) -> str:
        """Its texts, joined by line breaks, without attachments or the note."""
        return Text._on_own_lines([part.text for part in self.content if isinstance(part, Text)])

    @property
    def shown(self) -> tuple[Text | Image | File, ...]:
        """What a model is shown: the content, then the note."""
        return (*self.content, Text(f"\n[{self.note}]")) if self.note else self.content


ContentBlock: TypeAlias = Text | Image | File | Reasoning | ProviderPart | ToolUse | ToolResult


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """One message of a thread. A `tool` message holds exactly one `ToolResult`.

    `interrupted` marks an assistant message whose text was stopped part-way. `at` is when the message was
    recorded. Only a thread's history has it: a prompt holds no times.
    """

    role: Literal["user", "assistant", "tool"]
    blocks: tuple[ContentBlock, ...]
    id: str = ""
    interrupted: bool = False
    at: datetime | None = field(default=None, compare=False)

    @property
    def text(self) -> str:
        """The text of its `Text` and `ToolResult` blocks, without reasoning or attachments."""
        texts = [block.text for block in self.blocks if isinstance(block, (Text, ToolResult))]
        # A provider may split one sentence of a reply into blocks, as it does around a citation.
        return "".join(texts) if self.role == "assistant" else Text._on_own_lines(texts)

    @property
    def calls(self) -> tuple[ToolUse, ...]:
        """The tool calls in it, in order."""
        return tuple([block for block in self.blocks if isinstance(block, ToolUse)])
