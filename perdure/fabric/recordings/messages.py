"""A thread's earlier messages in a recording.

Reasoning and providers' own parts are left out. They are bound to the prompt that they were made under, and
may quote what `redact` is meant to hide.
"""

from collections.abc import Iterator, Sequence

from perdure.agents.content import input_parts
from perdure.fabric.recordings.format import RecordedMessage, RecordedToolUse
from perdure.fabric.recordings.values import Packer, unpacked
from perdure.kernel.core.content import ChatMessage, ContentBlock, File, Image, Text, ToolResult, ToolUse
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.storage.codec import ObjectCodec


def packed(message: ChatMessage, packer: Packer) -> RecordedMessage:
    result = next((each for each in message.blocks if isinstance(each, ToolResult)), None)
    blocks: Sequence[ContentBlock] = result.shown if result else message.blocks
    parts = [each.text if isinstance(each, Text) else each for each in blocks if _is_content(each)]
    return RecordedMessage(
        role=message.role,
        content=packer.value(parts[0] if len(parts) == 1 else parts or ""),
        calls=[
            RecordedToolUse(name=each.name, arguments=packer.arguments(each.arguments or {}))
            for each in message.calls
        ],
        is_error=bool(result and result.is_error),
    )


def _is_content(block: ContentBlock) -> bool:
    return isinstance(block, Text | Image | File)


def restored(recorded: Sequence[RecordedMessage], codec: ObjectCodec) -> Iterator[ChatMessage]:
    """The messages with new ids. Raises `InvalidInput` if an edit has parted a call from its result."""
    waiting: list[ToolUse] = []
    for number, each in enumerate(recorded):
        id = f"earlier/{number}"
        parts = input_parts(unpacked(each.content, codec), codec)
        if (each.role == "tool") != bool(waiting):
            raise InvalidInput(
                f"At earlier.{number}, each call needs one tool message, right after its reply."
            )
        if each.role == "tool":
            call = waiting.pop(0)
            yield ChatMessage("tool", (ToolResult(call.id, call.name, parts, each.is_error),), id)
            continue
        waiting = [
            ToolUse(call.name, unpacked(call.arguments, codec), f"call_earlier_{number}_{index}")
            for index, call in enumerate(each.calls)
        ]
        yield ChatMessage(each.role, (*(parts if each.content or not waiting else ()), *waiting), id)
    if waiting:
        raise InvalidInput("The last of the earlier messages has a call without its result.")
