"""The runs that one caller has started over MCP.

The client's model chooses the ids and thread names that arrive here. So even under an owner's token, which
reaches the whole tenant, it reaches only those runs, and only threads of its own.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from mcp.types import ElicitResult

from perdure.kernel.core.decimals import Rounded, replaced
from perdure.kernel.core.errors import AlreadySettled, InvalidInput, PerdureError, RunNotFound
from perdure.kernel.runtime.records import Status
from perdure.serving import long_numbers
from perdure.serving.gateway import Session
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.handover import Handover
from perdure.serving.gateway.session import is_asked, offered_agents
from perdure.serving.gateway.tokens import digest
from perdure.serving.gateway.views import Json
from perdure.serving.mcp import forms, results
from perdure.serving.mcp.tools import LIST, RUN_TOOLS, OfferedTool

PREFIX = "mcp_"
"""How the ids of these runs begin, and the names of the threads that a model chooses."""
MAX_LISTED = 20
"""The most runs that a model is shown, out of the caller's newest hundred."""
LONG_AGO = timedelta(minutes=10)
"""A client that waits for a result asks sooner than this. A later equal call may be meant as new work."""


class CallerRuns:
    def __init__(self, session: Session, trusts_forms: bool, user: Any = None) -> None:
        """`user` narrows them to those of one of the people who share the caller's token.

        `trusts_forms` says that whoever set the client up has vouched that a person fills in its forms.
        """
        self.session = session
        self._trusts_forms = trusts_forms
        self._caller = session.identity.caller
        self._prefix = PREFIX if user is None else f"{PREFIX}{digest(json.dumps(user))[:16]}_"

    def of_user(self, user: Any) -> "CallerRuns":
        return CallerRuns(self.session, self._trusts_forms, user)

    def tools(self) -> list[OfferedTool]:
        offered = offered_agents(self.session)
        return [OfferedTool(name, agent) for name, agent in offered.items() if name not in RUN_TOOLS]

    def tool(self, name: str) -> OfferedTool | None:
        offered = offered_agents(self.session)
        return OfferedTool(name, offered[name]) if name in offered else None

    async def start_with_key(self, tool: OfferedTool, arguments: Json, key: Any, retry: bool) -> Json:
        """The same `key` gives the same run. With `retry`, it gives a new one once that has failed."""
        id = self._id_for(key)
        while retry and (run := await self._find(id)) and run["status"] in (Status.FAILED, Status.CANCELLED):
            id = self._id_for(["after", id])
        return await self._start(id, tool, *tool.input_and_thread(arguments))

    def _id_for(self, key: Any) -> str:
        return self._prefix + digest(json.dumps([self._caller.id, key]))[:24]

    async def start_or_pick_up(self, tool: OfferedTool, arguments: Json) -> tuple[Json, bool]:
        """The run of an equal call whose result the client has not had, or else a new one.

        Also gives whether the run's result needs a word of warning, as the client may have meant new work.
        """
        input, thread = tool.input_and_thread(arguments)
        handover = Handover(self.session)
        # As floats, two long numbers could look the same.
        exact = replaced(input, Rounded, lambda number: number.written)
        id, claim = await handover.claim([tool.name, exact, thread], self._prefix)
        if not claim.is_new and (run := await self._find(id)):
            return run, claim.may_be_delivered or _has_ended_long_ago(run)
        try:
            return await self._start(id, tool, input, thread), False
        except PerdureError as error:
            if described(error)[0] < 500:
                await handover.withdraw(claim)
            raise

    async def _start(self, id: str, tool: OfferedTool, input: Any, thread: str | None) -> Json:
        thread = thread and self._prefix + thread
        return await self.session.call("runs.start", agent=tool.name, input=input, id=id, thread=thread)

    async def _find(self, id: str) -> Json | None:
        with suppress(RunNotFound):
            if self._is_own(run := await self.session.call("runs.get", id=id)):
                return run
        return None

    async def get(self, id: str) -> Json:
        if run := await self._find(id):
            return run
        raise RunNotFound(f"You have no run {id}. {LIST} lists yours.")

    async def newest(self) -> list[Json]:
        is_owner = self._caller.trust == "owner"  # anybody else is listed only their own
        found = await self.session.call("runs.list", roots=True, caller=self._caller.id if is_owner else None)
        return [run for run in found["items"] if self._is_own(run)][:MAX_LISTED]

    def _is_own(self, run: Json) -> bool:
        is_callers = run["caller"] == self._caller.id and not run["parent"]
        return bool(is_callers and run["id"].startswith(self._prefix))

    async def cancel(self, id: str) -> Json:
        await self.get(id)
        return await self.session.call("runs.cancel", id=id, reason="Its MCP client cancelled it.")

    async def to_ask(self, run: Json) -> dict[str, Json]:
        """The open requests of the run's tree that are to be put to the caller, by their ids.

        Every request is a person's to settle, and nothing shows whether a person or a model fills in a form.
        """
        if not self._trusts_forms:
            return {}
        return {
            request["id"]: request
            for request in run["requests"]
            if forms.fits_a_form(request) and await is_asked(self.session, request)
        }

    async def settle(self, run: Json, request: Json, reply: ElicitResult) -> bool:
        """Act on the reply to a request's form. Gives False if the person has left it for later.

        Raises `InvalidInput` if the form was filled in wrongly.
        """
        decision = forms.decision(run, request, reply.action, long_numbers.unmarked(reply.content or {}))
        if decision:
            with suppress(AlreadySettled):  # it expired, or somebody was quicker, and that stands
                await self.session.call(*decision)
        return decision is not None

    async def settle_all(self, id: str, replies: Mapping[str, ElicitResult]) -> None:
        """Act on replies, given by their requests' ids. One for a request that is not open is ignored."""
        run = await self.get(id)
        problems = []
        for request_id, request in (await self.to_ask(run)).items():
            if request_id in replies:
                try:
                    await self.settle(run, request, replies[request_id])
                except InvalidInput as error:
                    problems.append(error)
        if problems:
            raise problems[0]


def _has_ended_long_ago(run: Json) -> bool:
    since = datetime.now(UTC) - datetime.fromisoformat(run["updated_at"])
    return results.has_ended(run) and since > LONG_AGO
