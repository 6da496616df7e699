"""Calls a model with the attachments that it takes, whatever its client.

Providers word a refusal in their own ways and seldom say which attachment they mean. So after a refusal the
attachments are tried in small requests of their own, called *probes*. Invariants:

- An attachment is blamed only if a probe was accepted without it and refused with it.
- What is left out is reported with the next reply. The runtime records that and hands it back with later
  requests, so no refusal is met twice.
- What the probes cost is added to that reply's usage.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from perdure.infrastructure.providers.attachments import Attachment, Attachments
from perdure.kernel.core.content import ChatMessage, File, Text, ToolResult, ToolUse
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec

Generate = Callable[[LLMRequest, Callable[[str], None]], Awaitable[LLMResponse]]

MAX_IMAGES = 500
"""In one request, at OpenAI. Where a server takes fewer, its refusal shows that."""

_QUESTION = Text("This is only a test of the connection. Reply with the one word OK.")
_TOOL = ToolSpec("attach", "Attach files.", {"type": "object", "properties": {}})


@dataclass(slots=True)
class _Kept:
    """What is kept from one step of a run to the next."""

    attachments: Attachments
    unreported_usage: Usage | None = None
    tried_for_size: int = 0
    """How many of the attachments have been looked at after a request was too large."""


async def generate_with_attachments(
    generate: Generate,
    model: str,
    request: LLMRequest,
    on_text: Callable[[str], None],
    max_images: int = MAX_IMAGES,
) -> LLMResponse:
    """Call `generate` with only images, PDFs and text in the request, and again if it refuses some.

    `model` tells this model from all others, and is recorded. A refusal is a `ModelError` with the code
    `model_error` that is not retryable.
    """
    # Taken out while it is in use, as middleware may make two requests at once.
    kept: _Kept = request.memo.pop((_Kept, model), None) or _Kept(Attachments(model, max_images))
    attachments = kept.attachments
    await attachments.take_in(request)
    try:
        if attachments.all:
            response = await _Call(generate, request, kept).generate(on_text)
        else:
            response = await generate(request, on_text)
    finally:
        request.memo[_Kept, model] = kept
    if attachments.unreported:
        response = replace(response, left_out=tuple(attachments.unreported))
        attachments.unreported = []
    if kept.unreported_usage:
        response = replace(response, usage=response.usage + kept.unreported_usage)
        kept.unreported_usage = None
    return response


class _Call:
    """One request that has attachments, with the probes that it turns out to need."""

    def __init__(self, generate: Generate, request: LLMRequest, kept: _Kept) -> None:
        self._generate = generate
        self._request = request
        self._kept = kept
        self._attachments = kept.attachments
        self._was_refused = False
        self._suspects: list[list[Attachment]] = []
        """Those that have not been probed yet, in groups, the likeliest first."""
        self._accepted: list[Attachment] = []
        self._with_tool = False
        """Whether probes have a tool's result. Some servers take an image only from a user."""

    async def generate(self, on_text: Callable[[str], None]) -> LLMResponse:
        sent_text = False

        def send_text(text: str) -> None:
            nonlocal sent_text
            sent_text = True
            on_text(text)

        while True:
            try:
                return await self._generate(self._attachments.shown(self._request), send_text)
            except ModelError as error:
                if error.code == "context_overflow" and not sent_text and await self._leave_out_huge_pdfs():
                    continue
                if sent_text or not _is_refusal(error):
                    raise
                if not self._was_refused:
                    self._was_refused = True
                    await self._find_suspects()
                if not await self._leave_some_out():
                    raise

    async def _leave_out_huge_pdfs(self) -> bool:
        """Gives whether one is too large even by itself, which no summary of the thread could mend."""
        untried = self._attachments.all[self._kept.tried_for_size :]
        self._kept.tried_for_size = len(self._attachments.all)
        pdfs = [each for each in untried if each.is_sent and isinstance(each.shown[0], File)]
        self._with_tool = self._with_tool or any(each.from_tool for each in pdfs)
        if not pdfs or await self._probe([]):
            return False
        for pdf in pdfs:
            if error := await self._probe([pdf]):
                self._attachments.leave_out(pdf, "it is too large for the model", str(error))
        return any(each.left_out for each in pdfs)

    async def _find_suspects(self) -> None:
        sent = [each for each in reversed(self._attachments.all) if each.is_sent]
        self._with_tool = any(each.from_tool for each in sent)
        if not sent or await self._probe([]):  # it is refused for something else, such as the model's name
            return
        messages = self._request.messages
        last_reply = max((at for at, each in enumerate(messages) if each.role == "assistant"), default=-1)
        self._suspects = [
            [each for each in sent if each.position > last_reply],
            [each for each in sent if each.position < last_reply],
        ]

    async def _leave_some_out(self) -> bool:
        """Gives whether any was to blame."""
        while self._suspects:
            group = self._suspects.pop(0)
            await self._sift(group)
            if any(each.left_out for each in group):
                return True
        return False

    async def _sift(self, group: Sequence[Attachment]) -> None:
        """Leave out those of the group that are refused, by halving it.

        Each probe also holds those accepted so far. So if the model takes only so many, the newest stay.
        """
        if not group:
            return
        error = await self._probe([*self._accepted, *group])
        if error is None:
            self._accepted += group
        elif len(group) == 1:
            self._attachments.leave_out(group[0], "the model refused it", str(error))
        else:
            await self._sift(group[: len(group) // 2])
            await self._sift(group[len(group) // 2 :])

    async def _probe(self, attachments: Sequence[Attachment]) -> ModelError | None:
        """The refusal of a request that holds these and little else, or None if it is accepted."""
        from_user = [each.shown[0] for each in attachments if not each.from_tool]
        from_tool = [each.shown[0] for each in attachments if each.from_tool]
        messages = [ChatMessage("user", (*from_user, _QUESTION))]
        if self._with_tool:
            messages += [
                ChatMessage("assistant", (ToolUse(_TOOL.name, {}, "call00001"),)),
                ChatMessage("tool", (ToolResult("call00001", _TOOL.name, (Text("Done."), *from_tool)),)),
                ChatMessage("assistant", (Text("OK"),)),
                ChatMessage("user", (_QUESTION,)),
            ]
        tools = [_TOOL] if self._with_tool else []
        probe = LLMRequest("", messages, tools, options=replace(self._request.options, cache=False))
        try:
            usage = (await self._generate(probe, lambda text: None)).usage
        except ModelError as error:
            if _is_refusal(error) or error.code == "context_overflow":
                return error
            raise
        spent = self._kept.unreported_usage
        self._kept.unreported_usage = spent + usage if spent else usage
        return None


def _is_refusal(error: ModelError) -> bool:
    return error.code == "model_error" and not error.retryable
