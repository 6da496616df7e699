"""A thread's images and files, as one model is shown them.

A thread is sent whole at every step, so one attachment that a provider refuses would end it for good. Each is
therefore made fit to send, or else replaced by a line that says why it is left out. The log keeps the
original, for other models. The work is done once in a run: a step looks only at its new messages.
"""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from perdure.infrastructure.providers import sanitize
from perdure.infrastructure.providers.sanitize import Content
from perdure.kernel.core.content import ChatMessage, ContentBlock, File, Image, Text, ToolResult
from perdure.kernel.llm.client import LeftOut, LLMRequest


class Size(NamedTuple):
    """The most that one image may have: pixels on its longer side, and bytes."""

    side: int
    bytes: int


SIZES = (Size(8000, 3_750_000), Size(2000, 1_000_000), Size(2000, 150_000))
"""A thread's images get the first of these at which they fit in one request.

The first is Anthropic's limit, the strictest that we know of. Its 5 MB are counted in base64.
"""
FEW_IMAGES = 20
"""In a request with more, Anthropic takes no side over 2,000 pixels."""
MAX_TOTAL_BYTES = 15_000_000
"""In base64 that is 20 MB, which is Gemini's limit for a request."""
PDF = "application/pdf"

# Few threads, as each may hold a large image's pixels several times over.
_THREADS = ThreadPoolExecutor(2, "perdure-images")


@dataclass(slots=True, eq=False)
class Attachment:
    """One image or file at one place in a thread. If it is sent again, that is another attachment."""

    block: Image | File
    message: str
    index: int
    """Its place among the attachments of that message."""
    from_tool: bool
    position: int
    """Its message's place in the request."""
    shown: tuple[Content, ...] = ()
    size: Size | None = None
    """What `shown` was made for, if that is an image."""
    left_out: bool = False

    @property
    def key(self) -> tuple[str, int, str]:
        return self.message, self.index, self.description

    @property
    def description(self) -> str:
        return f"{_label(self.block)} of {len(self.block.data):,} bytes"

    @property
    def is_sent(self) -> bool:
        """Whether the model gets it as an image or a PDF, and not as text."""
        return not isinstance(self.shown[0], Text)

    def leave_out(self, reason: str) -> None:
        self.left_out = True
        self.shown = (Text(f"[{self.description} is left out: {reason}.]"),)


class Attachments:
    """Those of one run's requests to one model. `model` names it in the log."""

    def __init__(self, model: str, max_images: int) -> None:
        self.all: list[Attachment] = []
        self.unreported: list[LeftOut] = []
        """What has been left out since the last reply."""
        self._model = model
        self._max_images = max_images
        self._given: list[ChatMessage] = []
        self._shown: list[ChatMessage] = []
        self._by_position: dict[int, list[Attachment]] = {}

    def shown(self, request: LLMRequest) -> LLMRequest:
        """The request that was last taken in, as it is to be sent.

        A message stays the same object until it changes, by which a client sees that it has encoded it.
        """
        return replace(request, messages=self._shown.copy()) if self.all else request

    async def take_in(self, request: LLMRequest) -> None:
        earlier: list[Attachment] = []
        # A run gives the same objects at each step, and for those a comparison looks at nothing inside.
        if list(request.messages[: len(self._given)]) != self._given:  # as after a summary
            earlier = self.all
            self.all = []
            self._given = []
            self._shown = []
            self._by_position = {}
        new: list[Attachment] = []
        for position in range(len(self._given), len(request.messages)):
            message = request.messages[position]
            self._given.append(message)
            self._shown.append(message)
            if found := list(_attachments(message, position)):
                self._by_position[position] = found
                new += found
        if new:
            self.all += new
            self._recall(new, earlier, [*request.left_out, *self.unreported])
            await self._fit()

    def leave_out(self, attachment: Attachment, reason: str, error: str = "") -> None:
        attachment.leave_out(reason)
        record: LeftOut = {
            "model": self._model,
            "message": attachment.message,
            "index": attachment.index,
            "attachment": attachment.description,
            "reason": reason,
        }
        if error:
            record["error"] = error
        self.unreported.append(record)
        self._show(attachment.position)

    def _recall(
        self, new: Sequence[Attachment], earlier: Sequence[Attachment], records: Sequence[LeftOut]
    ) -> None:
        """Use what this run and the log already know of these attachments."""
        known = {each.key: each for each in earlier}
        reasons = {
            (each["message"], each["index"], each["attachment"]): each["reason"]
            for each in records
            if each["model"] == self._model
        }
        for each in new:
            if reason := reasons.get(each.key):
                each.leave_out(reason)
            elif (same := known.get(each.key)) and same.block == each.block:
                each.shown = same.shown
                each.size = same.size
                each.left_out = same.left_out
        for position in {each.position for each in new if each.shown}:
            self._show(position)

    async def _fit(self) -> None:
        # Those that are left out count too, so that the size never grows back and spoils the cache again.
        size = _size_for([each.block for each in self.all if _may_be_image(each.block)])
        loop = asyncio.get_running_loop()
        for each in self.all:
            if each.left_out or (each.shown and each.size in (None, size)):
                continue
            shown = await loop.run_in_executor(_THREADS, _sendable, each.block, size)
            if isinstance(shown, str):
                self.leave_out(each, shown)
                continue
            each.size = size if isinstance(shown[0], Image) else None
            if shown != each.shown:
                each.shown = shown
                self._show(each.position)
        images = [each for each in self.all if isinstance(each.shown[0], Image)]
        if len(images) > self._max_images:
            # A fifth goes at once, as each change to an old message spoils the provider's cache.
            for each in images[: -(self._max_images * 4 // 5)]:
                self.leave_out(each, f"a request holds at most {self._max_images} images")

    def _show(self, position: int) -> None:
        message = self._given[position]
        blocks = _replaced(message.blocks, iter(self._by_position[position]))
        self._shown[position] = replace(message, blocks=tuple(blocks))


def _attachments(message: ChatMessage, position: int) -> Iterator[Attachment]:
    if message.role == "assistant":  # no provider takes a model's own images back
        return
    index = 0
    for block in message.blocks:
        for part in block.content if isinstance(block, ToolResult) else (block,):
            if isinstance(part, Image | File):
                yield Attachment(part, message.id or str(position), index, message.role == "tool", position)
                index += 1


def _replaced(blocks: Sequence[ContentBlock], attachments: Iterator[Attachment]) -> Iterator[ContentBlock]:
    for block in blocks:
        if isinstance(block, Image | File):
            yield from next(attachments).shown
        elif isinstance(block, ToolResult):
            parts = _replaced(block.content, attachments)
            yield replace(block, content=tuple(part for part in parts if isinstance(part, Content)))
        else:
            yield block


def _size_for(images: Sequence[Image | File]) -> Size:
    for size in SIZES[1:] if len(images) > FEW_IMAGES else SIZES:
        if sum(min(len(each.data), size.bytes) for each in images) <= MAX_TOTAL_BYTES:
            return size
    return SIZES[-1]


def _may_be_image(block: Image | File) -> bool:
    return not _media_type(block).startswith("text/") and not block.data.startswith(b"%PDF-")


def _sendable(block: Image | File, size: Size) -> tuple[Content, ...] | str:
    """An image, a PDF or text, or else why the block is none of them. Its bytes outrank its media type."""
    from perdure.infrastructure.providers import images  # here, as Pillow is slow to import

    kind = _media_type(block)
    if not block.data:
        return "it is empty"
    try:
        if _may_be_image(block) and (fitted := images.fit(block.data, *size)):
            return fitted
    except images.Unusable as error:
        return str(error)
    if kind == PDF or block.data.startswith(b"%PDF-"):
        return (File(block.data, PDF, _name(block) or "document.pdf"),)
    decoded = block.data.decode(errors="replace")
    if kind.startswith("text/") or not ("\0" in decoded or "\ufffd" in decoded):
        return (Text(f"[{_label(block)}]\n{decoded}"),)
    return "the image is damaged" if kind in images.SENT.values() else "this type cannot be shown"


def _media_type(block: Image | File) -> str:
    return sanitize.text(block.media_type).partition(";")[0].strip().lower()


def _name(block: Image | File) -> str:
    return sanitize.text(block.name) if isinstance(block, File) else ""


def _label(block: Image | File) -> str:
    return " ".join(filter(None, ["File", _name(block), f"({_media_type(block)})"]))
