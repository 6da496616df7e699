"""Separates the thinking that some servers leave in a reply's text, as `<think>...</think>answer`.

Some chat templates put the opening tag in the prompt, so that the reply has only the closing one.
"""

from perdure.infrastructure.providers.reply import json_object

OPEN = "<think>"
CLOSE = "</think>"


class AnswerStream:
    """Filters a streamed reply, so that live text shows the answer and none of the thinking."""

    def __init__(self, may_start_thinking: bool) -> None:
        """With `may_start_thinking`, text is held back until a closing tag, even without an opening one."""
        self.may_start_thinking = may_start_thinking
        self._state = "start"
        self._held = ""

    def feed(self, delta: str) -> str:
        text = self._held + delta
        self._held = ""
        while self._state != "answer":
            if self._state == "thinking":
                if CLOSE not in text:
                    self._held = text[-len(CLOSE) :]  # the tag may be split across deltas
                    return ""
                text = text.partition(CLOSE)[2]
                self._state = "gap"
            if self._state == "gap":
                text = text.lstrip()
            if OPEN.startswith(text.lstrip()):  # too little to tell
                self._held = text
                return ""
            is_unopened = self._state == "start" and self.may_start_thinking
            self._state = "thinking" if is_unopened or text.lstrip().startswith(OPEN) else "answer"
        return text


def split(text: str, may_lack_opening: bool) -> tuple[str, str]:
    """The thinking and the answer of a whole reply. Tags that an answer only mentions stay in it."""
    thoughts: list[str] = []
    while True:  # a model may think, stop, and think again
        thinking, answer = _split_once(text, may_lack_opening and not thoughts)
        if answer == text:
            return "\n\n".join(filter(None, thoughts)), answer
        thoughts.append(thinking)
        text = answer


def _split_once(text: str, may_lack_opening: bool) -> tuple[str, str]:
    thinking, closed, answer = text.partition(CLOSE)
    if thinking.lstrip().startswith(OPEN):
        return thinking.lstrip().removeprefix(OPEN).strip(), answer.lstrip()
    is_quoted = thinking.count("`") % 2 == 1 or json_object(text) is not None
    is_in_a_sentence = thinking.endswith((" ", '"', "'")) and not answer.startswith("\n")
    if closed and may_lack_opening and not (OPEN in thinking or is_quoted or is_in_a_sentence):
        return thinking.strip(), answer.lstrip()
    return "", text
