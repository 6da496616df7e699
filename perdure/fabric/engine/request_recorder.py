"""Works out the field `sent` for one run's model calls. `log/sent.py` explains it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from perdure.agents.agent import Agent
from perdure.fabric.log import deltas, history
from perdure.fabric.log.events import Sent, WithSent
from perdure.fabric.log.sent import HEAD, LastRequest
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.shared_prefixes import SharedPrefix, SharedPrefixes
from perdure.fabric.storage.store import Data
from perdure.kernel.core.content import ChatMessage, ContentBlock
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.llm.client import GenerationOptions, LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec

TOO_LARGE: Sent = {"missing": "It held a value that is too large for max_value_bytes, or cannot be stored."}
_NOT_CALLED: Sent = {"missing": "Middleware answered, and no model was called."}

_NOT_READ = object()
_DEFAULT_OPTIONS = GenerationOptions()
_OPTIONS = [each.name for each in fields(GenerationOptions)]


@dataclass(slots=True)
class Handed:
    """A request that a model has been handed. Its lists are copied, as middleware may change them later."""

    request: LLMRequest
    messages: list[ChatMessage]
    tools: tuple[ToolSpec, ...]
    is_routed: bool
    reply: Sequence[ContentBlock] | None = None


class RequestRecorder:
    _prefix: SharedPrefix
    _agent: tuple[Agent[Any], int] | None = None
    """Whose `_prefix` is, with the version of its tools."""
    _step: int
    _thread: list[ChatMessage]
    """The messages since the last summary, uncut. It may grow beyond the try's `_length`."""
    _length: int

    def __init__(self, log: RunLog, prefixes: SharedPrefixes) -> None:
        self._log = log
        self._prefixes = prefixes
        self.handed: list[Handed] | None = None
        """The requests of the try that has no reply yet. None while there is no such try."""
        self._last: LastRequest | None = None
        """None if the log's account does not fit the thread, which must not fail the run."""
        self._summary: object = _NOT_READ
        """The run's own summary, as it was when `_last` was made."""
        self._answered: LastRequest | None = None
        """The request that was last described for a reply, which the log may or may not have taken."""
        self._followed = 0
        """How many of `progress.sent` have gone into `_last`."""
        self._places: dict[str, int] = {}
        self._placed = 0
        self._head: tuple[object, Data] = (None, HEAD)
        """The last head, after what it was made from."""

    def needs_prefix(self, agent: Agent[Any]) -> bool:
        return self._agent != (agent, agent.tools_version)

    async def store_prefix(self, agent: Agent[Any]) -> None:
        tenant = self._log.run.tenant
        self._prefix = self._prefixes.known(tenant, agent) or await self._prefixes.make(tenant, agent)
        if self._prefix.slip:
            self._log.share(self._prefix.slip)
        self._agent = agent, agent.tools_version

    def begin(self, step: int, thread: list[ChatMessage], earlier: history.Earlier) -> None:
        """A try of this step is about to be made."""
        progress = self._log.progress
        self.handed = []
        self._step = step
        self._thread = thread
        self._length = len(thread)
        if self._summary is not progress.summary:
            self._summary = progress.summary
            account = progress.sent if progress.summary else [*earlier.sent, *progress.sent]
            self._last = LastRequest.after(account, thread) if account else LastRequest()
            self._followed = len(progress.sent)
            self._places = {}
            self._placed = 0
        elif self._answered and self._followed < len(progress.sent):
            self._last = self._answered
            self._followed += 1
        self._answered = None

    def answered(self, response: LLMResponse) -> Sent:
        """Of several requests by middleware, that whose reply it has passed on counts, or else the last."""
        handed = self.handed
        if not handed:
            return _NOT_CALLED
        chosen = handed[-1]
        if chosen.reply is not response.blocks:
            chosen = next((each for each in handed if each.reply is response.blocks), chosen)
        sent, self._answered = self._described(chosen)
        return sent

    def add_unanswered(self, event: WithSent) -> None:
        """Give the event the request that has had no reply, if there is one and it can be stored."""
        if not self.handed:
            return
        event["sent"] = {**self._described(self.handed[-1])[0], "step": self._step}
        try:
            self._log.store.codec.encode(event)
        except Unstorable:
            event["sent"] = {**TOO_LARGE, "step": self._step}

    def _described(self, handed: Handed) -> tuple[Sent, LastRequest | None]:
        last = self._last or LastRequest()
        sent: Sent = {"thread": self._length} if self._last else {"thread": self._length, "anew": True}
        try:
            head = self._head_of(handed)
            if head is not last.head and head != last.head:
                sent["head"] = deltas.delta(head, last.head)
            if not last.is_continued_by(handed.messages, self._thread, self._length):
                sent["messages"] = last.stretches(handed.messages, self._thread, self._placed_thread())
        except (TypeError, AttributeError) as error:  # a client of the user's own may accept such a request
            return {
                "missing": f"Middleware left it with a part of the wrong type: {type(error).__name__}."
            }, None
        return sent, LastRequest(head, handed.messages, self._length)

    def _placed_thread(self) -> dict[str, int]:
        for place in range(self._placed, self._length):
            self._places[self._thread[place].id] = place
        self._placed = self._length
        return self._places

    def _head_of(self, handed: Handed) -> Data:
        request = handed.request
        prefix = self._prefix
        options = request.options
        route = None if handed.is_routed else request.route  # a router keeps that from its models
        schema = request.output_schema
        extra = repr(options.extra) if options.extra else ""  # middleware can change that dict in place
        system = request.system
        basis = (
            prefix,
            system,
            handed.tools,
            schema,
            options,
            extra,
            request.summarizing,
            route,
            request.left_out,
        )
        if basis == self._head[0]:
            return self._head[1]
        head = {
            "prefix": prefix.digest,
            "system": None if system == prefix.system else deltas.in_pieces(system, prefix.system),
            "tools": None if handed.tools == prefix.tools else self._tools(handed.tools),
            "output_schema": None if schema == prefix.output_schema else [schema],
            "options": None if options == _DEFAULT_OPTIONS else self._options(options),
            "summarizing": request.summarizing or None,
            "route": route,
            "left_out": list(request.left_out) or None,
        }
        self._head = basis, head
        return head

    def _tools(self, tools: Sequence[ToolSpec]) -> list[int | Data]:
        shared = self._prefix.tools
        places = {each.name: place for place, each in enumerate(shared)}
        return [
            places[each.name]
            if each.name in places and shared[places[each.name]] == each
            else self._prefixes.tool_as_data(each)
            for each in tools
        ]

    def _options(self, options: GenerationOptions) -> Data:
        given = {name: getattr(options, name) for name in _OPTIONS}
        return given | {"extra": self._prefixes.without_secrets(options.extra) if options.extra else {}}
