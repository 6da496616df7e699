"""A thread as one provider may be shown it, before it is put in that provider's format.

The `Origin.data` of a block has these keys, each of them optional:

- `id`: the provider's label for a call. `phase`: OpenAI's label for a message.
- `item`: the type of OpenAI's item for a call of a tool that it defines.
- `container`: Anthropic's sandbox. `citations`: the sources that OpenAI names for a text.
- `bound`: the fields that hold only under the prefix that they were made with, such as a signature.
- `prefix`: the digest of that prefix.
- `afresh`: the provider refused the bound fields of earlier replies, and made this one without them.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perdure.infrastructure.providers import sanitize
from perdure.kernel.core.content import (
    ChatMessage,
    ContentBlock,
    File,
    Image,
    Origin,
    ProviderPart,
    Reasoning,
    Text,
    ToolResult,
    ToolUse,
)


def from_origin(block: ContentBlock, key: str = "bound") -> Any:
    """A value from the block's origin, or None."""
    origin: Origin | None = getattr(block, "origin", None)
    return origin.data.get(key) if origin else None


class Transcript:
    """A thread, tidied for one provider.

    `messages` has no empty message, no two user or assistant messages in a row, and no other provider's part.
    A message is rendered from those before it alone, so a longer thread starts with the same bytes. `head` is
    whatever else the provider binds its parts to. `label` matches the call ids that it takes. `stand_ins`
    are those of `schemas.stand_ins`.
    """

    def __init__(
        self,
        provider: str,
        head: object,
        label: re.Pattern[str],
        *,
        afresh: bool = False,
        stand_ins: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        self.messages: list[ChatMessage] = []
        self.parts: list[ProviderPart] = []
        """Those in `messages`."""
        self.was_refused = afresh
        self._provider = provider
        self._label = label
        self._afresh = afresh
        self._stand_ins = stand_ins or {}
        self._digest = hashlib.sha256(json.dumps(head).encode())
        self._wire_ids: dict[str, str] = {}
        self._taken: set[str] = set()
        self._given: list[ChatMessage] = []
        """The messages as they came, with any that this has made up."""

    def can_extend_to(self, messages: Sequence[ChatMessage]) -> bool:
        """Whether these begin with all that it has, and leave that as it is shown now."""
        known = len(self._given)
        # A run gives the same objects at each step, and for those a comparison looks at nothing inside.
        return list(messages[:known]) == self._given and self._last_fresh_start(messages[known:]) is None

    def extend_to(self, messages: Sequence[ChatMessage]) -> None:
        """Take in those of the messages that it does not have yet."""
        new = messages[len(self._given) :]
        first_bound = len(new) if self._afresh else self._last_fresh_start(new) or 0
        self.was_refused = self.was_refused or first_bound > 0
        for position, message in enumerate(new):
            self._add(message, may_bind=position >= first_bound and not message.interrupted)
        if messages and (messages[-1].interrupted or self._pause_is_lost()):
            # As the last message it would be a prefill, which newer models refuse.
            self._add(ChatMessage("user", (Text("Continue."),)), may_bind=False)

    def stamp(self, block: ContentBlock) -> ContentBlock:
        """Record, on a block of the reply to this transcript, what it is bound to."""
        if not isinstance(block, Text | Reasoning | ProviderPart | ToolUse):
            return block
        given = block.origin.data if block.origin else {}
        data = {key: value for key, value in given.items() if value}
        if "bound" in data:
            data["prefix"] = self._prefix()
        if self._afresh:
            data["afresh"] = True
        if not data and not isinstance(block, ProviderPart):
            return replace(block, origin=None)
        return replace(block, origin=Origin(self._provider, data))

    def _pause_is_lost(self) -> bool:
        """Whether the thread ends in a paused reply that lacks the provider's parts, and so cannot go on."""
        last = self.messages[-1] if self.messages else None
        if not last or last.role != "assistant":
            return False
        return not any(isinstance(block, ProviderPart) for block in last.blocks)

    def _prefix(self) -> str:
        return self._digest.hexdigest()[:32]

    def _own(self, block: ContentBlock) -> Mapping[str, Any]:
        origin: Origin | None = getattr(block, "origin", None)
        return origin.data if origin and origin.provider == self._provider else {}

    def _last_fresh_start(self, messages: Sequence[ChatMessage]) -> int | None:
        starts = (
            position
            for position, message in enumerate(messages)
            if any(self._own(block).get("afresh") for block in message.blocks)
        )
        return max(starts, default=None)

    def _add(self, message: ChatMessage, *, may_bind: bool) -> None:
        self._given.append(message)
        blocks: Sequence[ContentBlock]
        if message.role == "assistant":
            blocks = self._reply(message.blocks, self._prefix() if may_bind else "")
            self.parts += (block for block in blocks if isinstance(block, ProviderPart))
        elif message.role == "tool":
            blocks = [self._result(block) for block in message.blocks if isinstance(block, ToolResult)]
        else:
            blocks = sanitize.content(message.blocks, "(empty message)")
        if not blocks:
            return
        self._digest.update(json.dumps([message.role, *filter(None, map(_fingerprint, blocks))]).encode())
        if self.messages and self.messages[-1].role == message.role != "tool":
            blocks = (*self.messages.pop().blocks, *blocks)
        self.messages.append(ChatMessage(message.role, tuple(blocks)))

    def _reply(self, blocks: Iterable[ContentBlock], prefix: str) -> list[ContentBlock]:
        shown: list[ContentBlock] = []
        for block in blocks:
            data = dict(self._own(block))
            if data.get("prefix") != prefix:
                data.pop("bound", None)
            origin = Origin(self._provider, data)
            if isinstance(block, Text) and block.text.strip():
                shown.append(Text(sanitize.text(block.text), origin))
            elif isinstance(block, ToolUse):
                # Servers parse past arguments, so broken ones cannot go back. The call's result explains.
                arguments = sanitize.data(block.arguments or {})
                name = sanitize.name(block.name)
                arguments = sanitize.renamed(arguments, self._stand_ins.get(name, {}))
                wire_id = self._wire_id(block.id, data.get("id"))
                shown.append(ToolUse(name, arguments, wire_id, origin=origin))
            elif isinstance(block, Reasoning | ProviderPart) and "bound" in data:
                shown.append(block)
        # Reasoning is refused without the item that it led to.
        while shown and isinstance(shown[-1], Reasoning):
            shown.pop()
        return shown

    def _wire_id(self, call_id: str, label: object) -> str:
        usable = isinstance(label, str) and self._label.fullmatch(label) and label not in self._taken
        wire_id = str(label) if usable else sanitize.name(call_id)
        while wire_id in self._taken:
            wire_id = f"call_{hashlib.sha256(f'{wire_id}{len(self._taken)}'.encode()).hexdigest()[:24]}"
        self._taken.add(wire_id)
        self._wire_ids[call_id] = wire_id
        return wire_id

    def _result(self, result: ToolResult) -> ToolResult:
        wire_id = self._wire_ids.get(result.call_id, result.call_id)
        return ToolResult(
            wire_id, result.name, sanitize.content(result.shown, "(no output)"), result.is_error
        )


def _fingerprint(block: ContentBlock) -> object:
    """What a block adds to the prefix's digest.

    Bound fields add nothing, as the rest decides which are shown.
    """
    match block:
        case Text():
            return block.text
        case Image() | File():
            return [block.media_type, getattr(block, "name", ""), hashlib.sha256(block.data).hexdigest()]
        case ToolUse():
            return [block.id, block.name, block.arguments]
        case ToolResult():
            return [block.call_id, block.is_error, *map(_fingerprint, block.content)]
    return None
