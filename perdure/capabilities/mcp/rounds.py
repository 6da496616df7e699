"""One round of a call of a server's tool: send the call, or go on with it, until it ends or must wait.

A server has four ways to put a result off. In the first two it has not taken the work on, and asks to be sent
the call again. In the others the call is under way, and is never sent again.

| The server                                   | The state has | The next round                       |
|----------------------------------------------|---------------|--------------------------------------|
| answers that input is required               | `sent`        | sends the call with the answers      |
| refuses until a person has visited a page    | `visit`       | sends the call as it was             |
| answers with a task                          | `task`        | gives any answers, and looks at it   |
| asks while the call's request is still open  | `open_call`   | answers, and waits for that request  |

A server may ask several questions at once. They wait in `asking`, and their `responses` go back together.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from perdure.capabilities.mcp import questions
from perdure.capabilities.mcp.client import ServerClient
from perdure.capabilities.mcp.connection import Connection
from perdure.capabilities.mcp.failures import SignInNeeded, VisitNeeded
from perdure.capabilities.mcp.open_call import QUESTION_TIMEOUT, Asked, OpenCall
from perdure.capabilities.mcp.results import reason_in
from perdure.kernel.core.errors import InvalidInput, NotExecuted, OutcomeUnknown, PerdureError
from perdure.kernel.tools.pending import Ask, Pending, RemoteTaskFailed
from perdure.kernel.tools.tool import ToolContext

MAX_SENDS = 50
"""How often one call is sent at a server's wish. This ends a server that never has enough."""

POLL_MS = 1000
"""The least time between two looks at a task whose server names none."""


class Round:
    """`request` has the arguments of the SDK's `call_tool`. `state` is what the last round left."""

    def __init__(
        self,
        client: ServerClient,
        connection: Connection,
        ctx: ToolContext[Any],
        state: dict[str, Any],
        request: Mapping[str, Any],
        timeout: float,
        repeatable: bool,
    ) -> None:
        self._client = client
        self._connection = connection
        self._server = connection.server
        self._label = connection.label
        self._ctx = ctx
        self._state = state
        self._request = request
        self._timeout = timeout
        self._repeatable = repeatable

    async def result(self) -> Any:
        """The SDK's `CallToolResult`. Raises `Pending`, or the call's error."""
        if self._state.get("asking"):
            self._take_answer()
        if "open_call" in self._state:
            return await self._go_on_with_open_call()
        if "task" in self._state:
            return await self._follow_task()
        return await self._send()

    # Sending the call.

    async def _send(self) -> Any:
        state = self._state
        request = dict(self._request)
        if "visit" in state and any(each["action"] != "accept" for each in state["responses"].values()):
            raise NotExecuted(f"{self._label} needs a visit to a page first, and the person has declined.")
        if "visit" not in state:
            request["input_responses"] = state.get("responses") or None
            request["request_state"] = state.get("request_state")
        if state.get("sent", 0) >= MAX_SENDS:
            raise PerdureError(
                f"{self._label} has asked for the call {MAX_SENDS} times, and never finished it."
            )
        call = OpenCall((self._ctx.tenant, self._ctx.caller.id), self._timeout)
        call.start(self._connection.call(call, request, self._repeatable))
        try:
            return await self._outcome_of(call)
        except VisitNeeded as needed:
            pages = {str(number): page for number, page in enumerate(needed.pages)}
        self._state = {"sent": state.get("sent", 0) + 1, "visit": True}
        raise self._ask_all(pages)

    async def _outcome_of(self, call: OpenCall) -> Any:
        from mcp import types

        from perdure.capabilities.mcp.tasks import NewTask

        outcome = await call.outcome()
        if isinstance(outcome, Asked):
            self._client.keep(call)
            self._state = {"open_call": call.id}
            try:
                raise self._ask_all({outcome.key: outcome.params})
            except PerdureError:
                call.drop()
                raise
        if isinstance(outcome, NewTask):
            self._state = {"task": outcome.task_id, "answered": []}
            raise self._wait_for_task(outcome.poll_interval_ms if outcome.status == "working" else 0)
        if isinstance(outcome, types.InputRequiredResult):
            self._state = {"sent": self._state.get("sent", 0) + 1, "request_state": outcome.request_state}
            if outcome.input_requests:
                raise self._ask_all({key: each.params for key, each in outcome.input_requests.items()})
            raise self._pending(f"{self._label} to take the call")
        return outcome

    async def _go_on_with_open_call(self) -> Any:
        call = self._client.open_calls.get(self._state["open_call"])
        if call is None:
            raise OutcomeUnknown(f"The connection on which {self._label} asked its question is gone")
        for key, response in self._state["responses"].items():
            call.answer(key, response)
        try:
            return await self._outcome_of(call)
        finally:
            if call.task.done():
                self._client.open_calls.pop(call.id, None)

    # A task.

    async def _follow_task(self) -> Any:
        """Part of a failed task's work may be done, so its error is never an objection to the arguments."""
        from perdure.capabilities.mcp import tasks

        try:
            problem = await self._give_answers()
            task = await self._connection.about_task(tasks.GET, tasks.TaskId(task_id=self._state["task"]))
        except SignInNeeded:
            raise
        except NotExecuted:
            raise self._wait_for_task(None, ", which is not answering") from None
        if task.status == "completed" and task.result:
            if task.result.is_error:
                raise RemoteTaskFailed(reason_in(self._server, task.result))
            return task.result
        if task.status not in ("working", "input_required"):
            why = task.error.message if task.error else task.status_message or "It gave no reason."
            raise RemoteTaskFailed(
                f"The call's task is {task.status}: {self._server.masked(why, every=True)}"
            )
        # A server may go on listing a question for a while after its answer.
        asked = (task.input_requests or {}).items()
        if new := {key: each.params for key, each in asked if key not in self._state["answered"]}:
            raise self._ask_all(new, problem)
        raise self._wait_for_task(task.poll_interval_ms)

    async def _give_answers(self) -> str:
        """Send the task any answers that it lacks. Gives what to tell the person, if they are refused."""
        from perdure.capabilities.mcp import tasks

        state = self._state
        problem = ""
        if responses := state.get("responses"):
            # A server ignores an answer that it has, so a crash after this does no harm.
            answers = tasks.Responses(task_id=state["task"], input_responses=responses)
            try:
                await self._connection.about_task(tasks.UPDATE, answers)
                state["answered"] += responses
            except OutcomeUnknown as error:  # one code stands for a lost task and a wrong answer
                problem = f"The last answer was not taken. {error}\n"
            state["responses"] = {}
        return problem

    def _wait_for_task(self, milliseconds: float | None, remark: str = "") -> Pending:
        pause = (POLL_MS if milliseconds is None else milliseconds) / 1000
        return self._pending(f"a task of {self._label}{remark}", pause=pause)

    # Questions.

    def _ask_all(self, asked: Mapping[str, Any], problem: str = "") -> Pending:
        asking = [questions.question_from(self._server, key, params) for key, params in asked.items()]
        if not self._connection.questions:
            words = " ".join(f"{each['message']} {each.get('url', '')}".strip() for each in asking)
            raise NotExecuted(f"{self._label} has a question, and is given questions=False: {words}")
        self._state["asking"] = asking
        self._state["responses"] = {}
        return self._ask_next(problem)

    def _ask_next(self, problem: str = "") -> Pending:
        question = self._state["asking"][0]
        prompt, schema = questions.wording(f"{self._request['name']} of {self._label}", question)
        ask = Ask(problem + prompt, schema, for_owners=question.get("for_owners", False))
        if call := self._client.open_calls.get(self._state.get("open_call", "")):
            ask = replace(ask, timeout=QUESTION_TIMEOUT, when_moot=partial(call.when_moot, question["key"]))
        return self._pending(f"an answer for {self._label}", ask=ask)

    def _take_answer(self) -> None:
        """Raises `Pending` until all of the server's questions have a response."""
        assert self._ctx.resumed
        question = self._state["asking"][0]
        try:
            self._state["responses"][question["key"]] = questions.response_to(question, self._ctx.resumed)
        except InvalidInput as error:
            raise self._ask_next(f"The last answer did not fit. {error}\n") from None
        del self._state["asking"][0]
        if self._state["asking"]:
            raise self._ask_next()

    def _pending(self, reason: str, **options: Any) -> Pending:
        state = self._state
        under_way = "task" in state or "open_call" in state
        # Each worker has a process of its own for a server that is a command.
        same_worker = "open_call" in state or bool(self._server.command)
        return Pending(reason, state, under_way, same_worker=same_worker, **options)


async def cancel(client: ServerClient, connection: Connection, state: Mapping[str, Any]) -> None:
    """Tell the server to stop a call that is under way."""
    from perdure.capabilities.mcp import tasks

    if "task" in state:
        await connection.about_task(tasks.CANCEL, tasks.TaskId(task_id=state["task"]))
    elif call := client.open_calls.pop(state["open_call"], None):
        call.drop()
