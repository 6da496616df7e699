"""The runs that one caller has started over MCP.

The client's model chooses the ids and thread names that arrive here. So even under an owner's token, which
reaches the whole tenant, it reaches only those runs, and only threads of its own.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mcp.types import ElicitResult

from perdure.fabric.internals import new_id
from perdure.kernel.core.errors import AlreadySettled, InvalidInput, RunNotFound
from perdure.kernel.runtime.records import Status
from perdure.serving.gateway import Session
from perdure.serving.gateway.session import is_asked, offered_agents
from perdure.serving.gateway.tokens import digest
from perdure.serving.gateway.views import Json
from perdure.serving.mcp import forms
from perdure.serving.mcp.tools import LIST, RUN_TOOLS, OfferedTool

PREFIX = "mcp_"
"""How the ids of these runs begin, and the names of the threads that a model chooses."""
MAX_LISTED = 20
"""The most runs that a model is shown, out of the caller's newest hundred."""


class CallerRuns:
    def __init__(self, session: Session, user: Any = None) -> None:
        """`user` narrows them to those of one of the people who share the caller's token."""
        self.session = session
        self._caller = session.identity.caller
        self._prefix = PREFIX if user is None else f"{PREFIX}{digest(json.dumps(user))[:16]}_"

    def tools(self) -> list[OfferedTool]:
        offered = offered_agents(self.session)
        return [OfferedTool(name, agent) for name, agent in offered.items() if name not in RUN_TOOLS]

    def tool(self, name: str) -> OfferedTool | None:
        offered = offered_agents(self.session)
        return OfferedTool(name, offered[name]) if name in offered else None

    def id_for(self, key: Any) -> str:
        """The id of a call's run. The same `key` gives the same id, and None a new one."""
        if key is None:
            return new_id(self._prefix)
        return self._prefix + digest(json.dumps([self._caller.id, key]))[:24]

    async def has_failed(self, id: str) -> bool:
        """Whether there is such a run, and it has ended without an output."""
        try:
            return (await self.get(id))["status"] in (Status.FAILED, Status.CANCELLED)
        except RunNotFound:
            return False

    async def start(self, id: str, tool: OfferedTool, arguments: Json) -> Json:
        input, thread = tool.input_and_thread(arguments)
        thread = thread and self._prefix + thread
        return await self.session.call("runs.start", agent=tool.name, input=input, id=id, thread=thread)

    async def get(self, id: str) -> Json:
        with suppress(RunNotFound):
            if self._is_own(run := await self.session.call("runs.get", id=id)):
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
        """The open requests of the run's tree that are to be put to the caller, by their ids."""
        return {
            request["id"]: request
            for request in run["requests"]
            if forms.fits_a_form(request) and await is_asked(self.session, request)
        }

    async def settle(self, run: Json, request: Json, reply: ElicitResult) -> bool:
        """Act on the reply to a request's form. Gives False if the person has left it for later.

        Raises `InvalidInput` if the form was filled in wrongly.
        """
        decision = forms.decision(run, request, reply.action, reply.content or {})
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
