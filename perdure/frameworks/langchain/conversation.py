"""A thread's messages as its graph last had them.

The log holds an input or a tool's result as it came, and middleware may then change it, as by removing a
card's number. Such middleware looks only at new messages, so a later run would send the model the original.
Each reply therefore records how the messages just before it were changed.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from perdure.frameworks.foreign_calls import as_data
from perdure.frameworks.langchain.messages import ORIGIN, kept, to_theirs
from perdure.kernel.core.content import ChatMessage, Origin, ProviderPart


class Conversation:
    def __init__(self, messages: Iterable[ChatMessage]) -> None:
        self.messages: list[BaseMessage] = []
        self._as_logged: dict[str | None, Any] = {}
        for message in messages:
            if changes := kept(message.blocks, "changes"):
                for each in _since_last_reply(self.messages):
                    each.content = changes.get(_key(each) or "", each.content)
            self.messages.append(to_theirs(message))
        self.note(_since_last_reply(self.messages))

    def note(self, messages: Iterable[BaseMessage]) -> None:
        """Remember what the log holds for these."""
        self._as_logged |= {_key(each): deepcopy(each.content) for each in messages}

    def changes(self, state: Sequence[BaseMessage]) -> list[ProviderPart]:
        """The block to add to the next reply, if anything has been changed."""
        changes = {
            _key(each): as_data(each.content)
            for each in _since_last_reply(state)
            if self._as_logged.get(_key(each), each.content) != each.content
        }
        return [ProviderPart(Origin(ORIGIN, {"changes": changes}))] if changes else []


def _since_last_reply(messages: Sequence[BaseMessage]) -> Iterator[BaseMessage]:
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return
        yield message


def _key(message: BaseMessage) -> str | None:
    return message.tool_call_id if isinstance(message, ToolMessage) else message.id
