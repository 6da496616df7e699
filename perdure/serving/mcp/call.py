"""One `tools/call`, which starts a run or picks one up, and stays with it for as long as the client can.

A run outlives its call, and a client that gets no result calls again. So an equal call picks up the same run,
until a reply with its result or its task has been sent (see `outbox.py`).
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from mcp import MCPError
from mcp.types import INVALID_PARAMS, CallToolRequestParams, ElicitResult

from perdure.capabilities.mcp import meta
from perdure.kernel.core.errors import InvalidInput
from perdure.serving import long_numbers
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.table import checked
from perdure.serving.gateway.views import Json, is_blocked
from perdure.serving.http import keepalive
from perdure.serving.mcp import results, tools
from perdure.serving.mcp.forms import form
from perdure.serving.mcp.runs import CallerRuns
from perdure.serving.mcp.watch import Report, Watch

WAIT_SECONDS = 45.0
"""How long a call waits for its run. Many clients give up after 60 s."""
TASK_AFTER = 2.0
"""The same for a client that has tasks. A quick run then needs no polling."""
FORM_SECONDS = 600.0
"""How long a call waits for a person who has its form before them."""
MAX_FORMS = 50
"""The most forms of one call. A client that fills them in by itself could be wrong for ever."""

Ask = Callable[[str, str, Json], Awaitable[ElicitResult]]
"""Sends a form and gives the reply. It takes the ids of the run and the request, and then the form."""


@dataclass(frozen=True)
class Peer:
    """What the client can do."""

    has_tasks: bool
    has_forms: bool
    ask: Ask | None
    """None from MCP 2026-07-28 on, where forms go in a result and the client calls again with the replies."""
    report: Report
    will_get: Callable[[str], Awaitable[None]]
    """Is given the run's id, if the reply is to have its result or its task."""


class Call:
    def __init__(self, runs: CallerRuns, peer: Peer, params: CallToolRequestParams) -> None:
        self._runs = runs
        self._peer = peer
        self._params = params
        self._run: Json = {}
        """The run as it was last read."""
        self._to_ask: dict[str, Json] = {}
        self._settled: set[str] = set()
        """The requests that were replied to. A declined question is open until its run has stopped."""
        self._problems: dict[str, str] = {}
        self._is_dismissed = False
        self._may_mean_new_work = False

    async def result(self) -> Json:
        try:
            return await self._result()
        except MCPError:
            raise
        except Exception as error:
            status, problem = described(error)
            if self._run and self._peer.has_tasks:
                return self._task()
            if self._run or (self._params.request_state and status >= 500):
                id = self._run.get("id") or str(self._params.request_state)
                return results.unfinished(id, "The run cannot be read just now.")
            return results.error(problem["message"])

    async def _result(self) -> Json:
        name = self._params.name
        arguments = long_numbers.unmarked(self._params.arguments or {})
        if name == tools.LIST:
            return _listing(await self._runs.newest())
        if name == tools.CANCEL:
            run = await self._runs.cancel(checked(tools.OfRun, arguments).run)
            return {"content": [results.text(f"It has been told to stop. {results.standing(run)}")]}
        if self._params.request_state is not None:
            self._run = await self._runs.get(self._params.request_state)
            await self._take_replies()
        elif self._params.input_responses:
            raise MCPError(INVALID_PARAMS, "inputResponses need the requestState that came with their forms.")
        elif name == tools.WAIT:
            self._run = await self._runs.get(checked(tools.OfRun, arguments).run)
        else:
            return await self._start(name, arguments)
        if not results.has_ended(self._run):
            await self._follow()
        return await self._outcome()

    async def _start(self, name: str, arguments: Json) -> Json:
        if not (tool := self._runs.tool(name)):
            raise MCPError(INVALID_PARAMS, f"There is no tool {name[:80]!r} for you. tools/list names them.")
        given = self._params.meta or {}
        try:
            if (key := given.get(meta.ID)) is None:
                self._run, self._may_mean_new_work = await self._runs.start_or_pick_up(tool, arguments)
            else:
                retry = given.get(meta.RETRY) is True
                self._run = await self._runs.start_with_key(tool, arguments, key, retry)
        except Exception as error:
            status, problem = described(error)
            if status < 500:
                return results.error(f"Nothing was started. {problem['message']}")
            return results.error(
                "Service unavailable, so the run may or may not have started. "
                "Make exactly the same call again, which starts no second one."
            )
        await self._follow()
        return await self._outcome()

    def _task(self) -> Json:
        return {**results.task(self._run), "resultType": "task"}

    async def _outcome(self) -> Json:
        run = self._run
        if results.has_outcome(run):
            await self._peer.will_get(run["id"])
            return results.of_earlier_call(run) if self._may_mean_new_work else results.result(run)
        if self._peer.has_tasks:
            await self._peer.will_get(run["id"])
            return self._task()
        if self._to_ask and not (self._peer.ask or self._is_dismissed):
            forms = {id: self._form(id) for id in self._to_ask}
            return {"resultType": "input_required", "inputRequests": forms, "requestState": run["id"]}
        return results.result(run)

    async def _follow(self) -> None:
        """Stay with the run until there is something to tell the client."""
        watch = Watch(self._runs.session, self._run["id"], self._peer.report)
        async with watch.running():
            with suppress(TimeoutError):
                for _ in range(MAX_FORMS):
                    async with asyncio.timeout(TASK_AFTER if self._peer.has_tasks else WAIT_SECONDS):
                        await self._until_it_needs_the_client(watch)
                    if self._is_dismissed or not (self._to_ask and self._peer.ask):
                        break
                    async with asyncio.timeout(FORM_SECONDS):
                        await self._ask_one(self._peer.ask, watch)

    async def _until_it_needs_the_client(self, watch: Watch) -> None:
        """Return once the run has ended, has a form to show, or waits for something worth telling."""
        while True:
            was_over = watch.is_over
            await self._look()
            if results.has_ended(self._run):
                return await watch.finish()
            if self._to_ask or self._is_dismissed or self._is_held_up():
                return None
            await watch.change()
            if was_over:  # it had failed, and has been resumed since
                return None

    def _is_held_up(self) -> bool:
        """Whether the run waits for somebody else. A model that has asked to wait knows that already."""
        others = [each for each in self._run["requests"] if each["id"] not in self._settled]
        is_stuck = is_blocked(self._run) and not self._settled
        return self._params.name != tools.WAIT and bool(others or is_stuck)

    async def _look(self) -> None:
        self._to_ask = {}
        self._run = await self._runs.get(self._run["id"])
        if self._peer.has_forms:
            to_ask = await self._runs.to_ask(self._run)
            self._to_ask = {id: request for id, request in to_ask.items() if id not in self._settled}

    def _form(self, request_id: str) -> Json:
        return form(self._to_ask[request_id], self._problems.get(request_id, ""))

    async def _ask_one(self, ask: Ask, watch: Watch) -> None:
        """Show the oldest request's form, until it is replied to or the request is settled elsewhere."""
        id, request = next(iter(self._to_ask.items()))
        shown = results.sendable(self._form(id))
        replies = []

        async def reply() -> None:
            try:
                replies.append(await ask(self._run["id"], id, shown))
            except (MCPError, ValueError):  # the client could not show it, or sent nonsense
                self._is_dismissed = True

        async def settled_elsewhere() -> None:
            while id in self._to_ask and not watch.is_over:
                await watch.change()
                await self._look()

        await keepalive.first_of(reply(), settled_elsewhere())
        if replies:
            await self._settle(request, replies[0])

    async def _take_replies(self) -> None:
        """Act on the replies with which the client has called again."""
        for id, request in (await self._runs.to_ask(self._run)).items():
            if isinstance(reply := (self._params.input_responses or {}).get(id), ElicitResult):
                await self._settle(request, reply)

    async def _settle(self, request: Json, reply: ElicitResult) -> None:
        try:
            is_settled = await self._runs.settle(self._run, request, reply)
        except InvalidInput as error:
            self._problems[request["id"]] = described(error)[1]["message"]
            return
        if is_settled:
            self._settled.add(request["id"])
        else:
            self._is_dismissed = True


def _listing(runs: list[Json]) -> Json:
    shown = [
        {"run": run["id"], "tool": run["agent"], "status": run["status"], "started": run["created_at"]}
        for run in runs
    ]
    return {"content": [results.text(json.dumps({"runs": shown}))], "structuredContent": {"runs": shown}}
