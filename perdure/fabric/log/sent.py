"""What a model was sent, as the field `sent` of the event that ends its call.

Requests repeat each other, so the field says only how one differs from the last that was answered in its
thread. Most say nothing but how long the thread had grown. After a summary the account begins anew, so that
neither a worker nor a reader has to look further back than that.

A request is its messages and its *head*, which is all the rest. The head points into a `SharedPrefix` for
what the agent's code fixes. What was computed for the run, or changed by middleware, may be personal. So it
stands in the event, and is erased with the thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.fabric.log import deltas
from perdure.fabric.log.events import RUN_ENDING, Sent, Stretch
from perdure.fabric.storage.store import Data
from perdure.kernel.core.content import ChatMessage, Text, ToolResult

HEAD: Data = dict.fromkeys(
    ("prefix", "system", "tools", "output_schema", "options", "summarizing", "route", "left_out")
)
"""None stands for what the shared prefix has, or else for the default."""


@dataclass(slots=True)
class LastRequest:
    """A request, from which the next is told apart. `thread` is always the messages since the summary."""

    head: Data = field(default_factory=lambda: HEAD)
    messages: list[ChatMessage] = field(default_factory=list)
    thread_length: int = 0

    @classmethod
    def after(cls, account: Sequence[Sent], thread: Sequence[ChatMessage]) -> "LastRequest | None":
        """The last of these requests. None if they do not fit the thread."""
        request = cls()
        first = max((index for index, sent in enumerate(account) if "anew" in sent), default=0)
        try:
            for sent in account[first:]:
                request._follow(sent, thread)
        except (LookupError, TypeError):
            return None
        return request

    def _follow(self, sent: Sent, thread: Sequence[ChatMessage]) -> None:
        if sent["thread"] > len(thread):
            raise IndexError
        if "head" in sent:
            self.head = deltas.applied(sent["head"], self.head)
        if "messages" in sent:
            self.messages = [each for part in sent["messages"] for each in self._stretch(part, thread)]
        else:
            self.messages += thread[self.thread_length : sent["thread"]]
        self.thread_length = sent["thread"]

    def _stretch(self, part: Stretch, thread: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
        if "last" in part:
            return self.messages[slice(*part["last"])]
        if "thread" in part:
            return thread[slice(*part["thread"])]
        original = _as_data(thread[part["like"]]) if "like" in part else None
        return [_message(deltas.applied(part["message"], original))]

    def is_continued_by(self, messages: list[ChatMessage], thread: list[ChatMessage], length: int) -> bool:
        """Whether these are the last messages, and then the thread's new ones as they are."""
        return messages == self.messages + thread[self.thread_length : length]

    def stretches(
        self, messages: list[ChatMessage], thread: list[ChatMessage], places: dict[str, int]
    ) -> list[Stretch]:
        """The messages, with as many as can be named and not stored. `places` has the thread's by id."""
        parts: list[Stretch] = []
        by_id: dict[str, list[int]] = {}
        position = 0
        while position < len(messages):
            message = messages[position]
            place = places.get(message.id)
            is_new = place is not None and place >= self.thread_length
            start = None if is_new else self._place_of(message, place, thread, by_id)
            if start is not None:
                length = deltas.alike(messages, position, self.messages, start)
                parts.append({"last": [start, start + length]})
            elif place is not None and thread[place] == message:
                length = deltas.alike(messages, position, thread, place)
                parts.append({"thread": [place, place + length]})
            elif place is not None:
                length = 1
                change = deltas.delta(_as_data(message), _as_data(thread[place]))
                parts.append({"like": place, "message": change})
            else:
                length = 1
                parts.append({"message": deltas.delta(_as_data(message), None)})
            position += length
        return parts

    def _place_of(
        self, message: ChatMessage, guess: int | None, thread: list[ChatMessage], by_id: dict[str, list[int]]
    ) -> int | None:
        """Where the last request had this message. `by_id` is filled only if no likely place has it."""
        last = self.messages
        for place in (guess, 0, len(last) - 1):
            if place is not None and 0 <= place < len(last) and last[place] == message:
                return place
        if guess is not None and thread[guess] == message:
            return None
        if not by_id:
            for place, each in enumerate(last):
                by_id.setdefault(each.id, []).append(place)
        return next((place for place in by_id.get(message.id, ()) if last[place] == message), None)


def without_sent(kind: str, data: Data) -> Data:
    """An event's fields for any reader but `Run.prompt`, as not every reader may see instructions."""
    if kind == RUN_ENDING.kind:
        return {**data, "data": without_sent(data["kind"], data["data"])}
    return {name: value for name, value in data.items() if name != "sent"} if "sent" in data else data


def _as_data(message: ChatMessage) -> Data:
    blocks = [_block_as_data(each) for each in message.blocks]
    return {"role": message.role, "blocks": blocks, "id": message.id, "interrupted": message.interrupted}


def _block_as_data(block: Any) -> Any:
    """Texts are laid open, so that a delta can reach into them. The codec knows the other blocks."""
    if isinstance(block, Text):
        return {"text": block.text, "origin": block.origin}
    if isinstance(block, ToolResult):
        return {
            "call_id": block.call_id,
            "name": block.name,
            "content": [_block_as_data(each) for each in block.content],
            "is_error": block.is_error,
            "note": block.note,
        }
    return block


def _message(data: Data) -> ChatMessage:
    return ChatMessage(data["role"], tuple(map(_block, data["blocks"])), data["id"], data["interrupted"])


def _block(data: Any) -> Any:
    if isinstance(data, dict) and "call_id" in data:
        content = tuple(map(_block, data["content"]))
        return ToolResult(data["call_id"], data["name"], content, data["is_error"], data["note"])
    return Text(data["text"], data["origin"]) if isinstance(data, dict) and "origin" in data else data
