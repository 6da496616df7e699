"""An input that a guardrail has stopped is in the thread's history, and must not reach the model later."""

from collections.abc import Sequence
from itertools import zip_longest

from perdure.kernel.core.content import ChatMessage


def without_unanswered(history: Sequence[ChatMessage]) -> list[ChatMessage]:
    """The history without the inputs that got no whole reply."""
    whole = [message for message in history if not message.interrupted]
    return [
        message
        for message, following in zip_longest(whole, whole[1:])
        if message.role != "user" or (following and following.role == "assistant")
    ]
