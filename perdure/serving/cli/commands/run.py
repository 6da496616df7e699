"""`perdure run`."""

import asyncio
import math
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from perdure.agents.agent import Agent
from perdure.agents.arriving import from_keyboard
from perdure.agents.workflow import Workflow
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.infrastructure.serving_factory import App, plain
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import Conflict, InvalidInput, RunNotFound
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import Status
from perdure.kernel.storage.codec import visible
from perdure.serving.cli import keyboard, terminal, views, wording
from perdure.serving.cli.agent_selection import app_of, select_agent
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.follow_run import RunFollower
from perdure.serving.cli.importing import FORMS
from perdure.serving.cli.loading import declared_names, default_name, is_prompt
from perdure.serving.cli.options import Json, Tenant, Url
from perdure.serving.cli.terminal import err, out, styled

_USAGE = 'Write: perdure run app.py "your prompt", or: perdure run --model provider:name "your prompt".'


def run(
    name: Annotated[str | None, typer.Argument(metavar="AGENT", help=f"{FORMS}.")] = None,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Or a workflow's input. With -, read from stdin.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="Try this model, in place of AGENT.")
    ] = None,
    thread: Annotated[str | None, typer.Option(metavar="NAME", help="The conversation to add to.")] = None,
    run_id: Annotated[
        str | None,
        typer.Option("--id", metavar="RUN", help="The run's id. Without PROMPT, continue that run."),
    ] = None,
    stream: Annotated[
        bool | None,
        typer.Option(help="Print text as it comes, or only the answer. By default on a terminal."),
    ] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> Exit:
    """Run an agent on a prompt, or a workflow on its input, and print its answer.

    On a terminal it asks for approvals, doubts and answers. Elsewhere it prints them and exits with 3.
    Ctrl-C cancels the run.
    """
    if model is not None:
        if prompt is not None:
            raise InvalidInput(f"--model takes the place of an agent, so it goes with one prompt. {_USAGE}")
        prompt = name
        name = None
    elif prompt is None and (is_prompt(name) if name is not None else declared_names()):
        prompt = name
        name = default_name()
    if name is None and model is None:
        raise InvalidInput(f"An agent and a prompt are needed. {_USAGE}")
    prompt = sys.stdin.buffer.read().decode(errors="replace") if prompt == "-" else prompt
    live = not as_json and (out.is_terminal if stream is None else stream)
    terminal.hide_logged_requests()
    # What the agent's own code prints must not be taken for its answer.
    with redirect_stdout(sys.stderr):
        agent = select_agent(name, model or "")
        job = _Job(agent, name, model, app_of(agent, name), Database(url, tenant), as_json)
        return asyncio.run(job.perform(prompt, run_id, thread, live))


def _input(agent: AgentProtocol[Any], typed: str | None) -> Any:
    """The typed prompt as the agent's input.

    A workflow, or an agent with `input=`, gets JSON if that fits its type, and otherwise text.
    """
    if not isinstance(agent, Workflow):
        if typed is None:
            raise InvalidInput(f"An agent and a prompt are needed. {_USAGE}")
        if not typed.strip():
            raise InvalidInput(f"The prompt is empty. {_USAGE}")
        if not (isinstance(agent, Agent) and agent.input.is_typed):
            return typed
    if typed is None:
        if _needs_input(agent):
            raise InvalidInput(f"Workflow {agent.name} needs an input. Give it after the workflow's name.")
        return None
    value = typed if agent.profile.input is str else from_keyboard(typed)
    try:
        agent.admit(value)
    except InvalidInput as error:
        with suppress(InvalidInput):  # text that only looks like JSON, for a type such as `str | None`
            agent.admit(typed)
            return typed
        is_text = agent.profile.input is not None and visible(value) == typed
        hint = " It was read as text, as it is not JSON." if is_text else ""
        raise InvalidInput(f"{error}{hint}") from None
    return value


def _needs_input(agent: AgentProtocol[Any]) -> bool:
    if not isinstance(agent, Workflow):
        return True
    return agent.parameter is not None and agent.parameter.default is agent.parameter.empty


@dataclass(frozen=True)
class _Job:
    """One `perdure run`, once its arguments are read."""

    agent: AgentProtocol[Any]
    name: str | None
    model: str | None
    """This or `name` is how the command line named the agent."""
    app: App
    database: Database
    as_json: bool

    async def perform(self, prompt: str | None, run_id: str | None, thread: str | None, live: bool) -> Exit:
        continues = prompt is None and run_id is not None
        if continues and _needs_input(self.agent):
            self.database.check_exists()
        input = None if continues else _input(self.agent, prompt)
        async with self.database.worker(self.app, worker="own") as rt:
            run = await self._existing(rt, run_id or "") if continues else None
            had_ended = run is not None and (await run.state()).status.ended
            interactive = keyboard.present() and not self.as_json
            team = [each.name for each in self.app.agents]
            # The start is inside, as one that Ctrl-C cut short might be stored and never cancelled.
            with SignalReceiver() as signals:
                run = run or await rt.start(self.agent, input, id=run_id, thread=thread)
                follower = RunFollower(rt, run, team, signals, live=live, interactive=interactive)
                if had_ended:
                    follower.printer.since = math.inf
                state = await follower.follow()
            if self.as_json:
                out.json(await _document(run, state))
            if follower.signal and state.status is not Status.COMPLETED:
                self._say_stopped(run, state)
                return Exit.of_signal(follower.signal)
            if not state.status.ended:
                self._say_paused(run, state)
                return Exit.PAUSED
            if state.status is Status.FAILED and self.database.durable:
                err.say(
                    styled(
                        f"To try again from where it failed: {self.database.command('resume', run.id)}", "dim"
                    )
                )
            output = await run.result()
        if not (self.as_json or follower.printer.answered or output is None):
            out.write(wording.text(output).removesuffix("\n") + "\n")
        if err.is_terminal:
            err.say(styled(f"Run {run.id}: {wording.usage(state.usage)}", "dim"))
        return Exit.OK

    async def _existing(self, rt: Runtime, run_id: str) -> Run[Any] | None:
        """The run that `--id` continues.

        None if it is to be started, as for a workflow that needs no input.
        """
        try:
            run = await rt.get(run_id)
        except RunNotFound:
            if _needs_input(self.agent):
                raise
            return None
        state = await run.state()
        if (owner := state.agent) != self.agent.name:
            raise Conflict(f"Run {run_id} is of the agent {owner}, not {self.agent.name}. Name that agent.")
        if not state.status.ended:
            await RuntimeInternals(rt).check_executable(state.agent)
        return run

    def _say_stopped(self, run: Run[Any], state: RunState) -> None:
        views.list_requests(err, state.requests, self.database)
        if state.status.ended:
            err.say(f"Run {run.id} is {state.status}.")
        else:
            self._say_how_to_continue(run, f"Run {run.id} is unfinished.")

    def _say_paused(self, run: Run[Any], state: RunState) -> None:
        if state.id != run.id:
            err.say(f"Run {run.id} is queued behind run {state.id}, on thread {state.thread}.")
        if not state.requests:
            err.say(f"Run {state.id} is {state.status}: {state.reason}")
        views.list_requests(err, state.requests, self.database)
        news = "needs a person" if state.requests else "is held up until that is mended"
        self._say_how_to_continue(run, f"Run {state.id} {news}.")

    def _say_how_to_continue(self, run: Run[Any], news: str) -> None:
        if self.database.durable:
            command = self.database.command("run", self.name, model=self.model, id=run.id)
            err.say(f"{news} Any worker can continue it afterwards, and so can:\n  ", styled(command, "cyan"))
        else:
            err.say(f"{news} It was in memory://, so it is lost now. A sqlite:// URL would have kept it.")


async def _document(run: Run[Any], last: RunState) -> dict[str, Any]:
    """The run's state, with its `output` if it has one, or the state of a run `ahead` that holds it up."""
    if last.id != run.id:
        return {**plain(await run.state()), "ahead": last}
    return {**plain(last), **({"output": await run.result()} if last.status is Status.COMPLETED else {})}
