"""The demo's steps. Each line is printed after the thing has happened, from what was read back."""

import asyncio
import secrets
from collections.abc import Callable
from itertools import count
from typing import Any

from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.core.identity import Caller
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.serving.cli import timeline, wording
from perdure.serving.cli.demo.ledger import Ledger, dollars
from perdure.serving.cli.demo.process import WorkerProcess
from perdure.serving.cli.demo.support import COMPLAINT, ORDER, PRICE
from perdure.serving.cli.demo.worker import WorkerConfig
from perdure.serving.cli.terminal import Part, joined, out, styled

APPROVER = Caller("demo", "owner")
POLL_SECONDS = 0.02
"""How often the run is read, so that each step is printed as it happens."""

STEP_TIMEOUT = 600
"""The seconds for which one step may go on. A real model on a laptop can be slow."""


class Story:
    def __init__(self, rt: Runtime, url: str, model: str | None, ledger: Ledger) -> None:
        self._rt = rt
        self._ledger = ledger
        self._steps = count(1)
        # A name of its own keeps these workers off every other run in the database, an earlier demo's too.
        agent = f"demo-support-{secrets.token_hex(4)}"
        self._config = WorkerConfig(url=url, agent=agent, model=model, ledger=ledger.path, delay=0)

    async def tell(self, first: WorkerProcess, second: WorkerProcess) -> None:
        """Raises `PerdureError` unless the run completes and the ledger shows one refund."""
        self._ledger.create()
        self._ledger.add("payment", ORDER, PRICE, "checkout")
        # Its refund hangs once the money has moved, so that the kill lands at the worst moment every time.
        await first.start({**self._config, "delay": STEP_TIMEOUT})
        self._introduce()
        run = await self._rt.start(self._config["agent"], COMPLAINT)
        try:
            self._step(f"Worker A starts (pid {first.pid}). A customer writes: ", styled(COMPLAINT, "italic"))
            await self._approve(run, first)
            await self._kill(run, first)
            await self._take_over(run, second)
        finally:
            await run.cancel("The demo was stopped.", force=True)  # an ended run is left as it is
        await self._read_back(run)

    def _introduce(self) -> None:
        model = self._config["model"]
        out.say(styled("A worker is killed in the middle of a refund. Is the customer paid twice?", "bold"))
        out.say("The processes, the SIGKILL, the database and the ledger are real.")
        out.say(f"So is the model: {model}." if model else "The model is scripted; --model uses a real one.")
        out.say()

    def _step(self, *parts: Part) -> None:
        out.columns([(styled(f"{next(self._steps)}.", "bold cyan"), joined(*parts))], indent=1)

    async def _approve(self, run: Run[Any], worker: WorkerProcess) -> None:
        state = await self._until(run, worker, lambda state: bool(state.requests))
        if not state.requests:
            raise PerdureError(
                f"The model answered without asking for a refund: {wording.brief(await run.result())!r} "
                "Try a model that is better at calling tools."
            )
        request = state.requests[0]
        await self._rt.approve(request.id, by=APPROVER)
        call = styled(wording.call(request.tool or "", request.arguments), "bold")
        self._step("The agent wants to call ", call, ". That needs a person, and the demo approves it.")

    async def _kill(self, run: Run[Any], worker: WorkerProcess) -> None:
        await self._until(run, worker, lambda _: bool(self._ledger.entries("refund")))
        if not (refunds := self._ledger.entries("refund")):
            raise PerdureError(f"Run {run.id} ended before any money moved: {(await run.state()).reason}")
        self._step(f"The ledger pays out {dollars(-refunds[0].cents)}. The tool has not returned yet.")
        await worker.kill()
        self._step(
            styled(f"kill -9 {worker.pid}", "bold red"),
            ". Worker A is dead, and the log says only that the refund began. A retry would pay again.",
        )

    async def _take_over(self, run: Run[Any], worker: WorkerProcess) -> None:
        await worker.start(self._config)
        self._step(f"Worker B starts (pid {worker.pid}), to take the run over.")
        while not (state := await self._until(run, worker, lambda state: state.paused)).status.ended:
            if not state.requests or state.requests[0].kind is not RequestKind.APPROVAL:
                raise PerdureError(f"Run {run.id} is {state.status}: {state.reason}")
            await self._rt.deny(state.requests[0].id, "The order is already refunded.", by=APPROVER)
            self._step("The model asks for another refund, and the demo denies it.")
        async for event in run.events(follow=False):
            if event.kind is Kind.TOOL_COMPLETED and event.data.get("by") == "reconcile":
                self._step(
                    "It does not run the tool again. The tool's ",
                    styled("reconcile", "bold"),
                    " function looks in the ledger, and finds the refund.",
                )
        if state.status is Status.COMPLETED:
            self._step("The agent answers: ", styled(await run.result(), "italic"))

    async def _until(self, run: Run[Any], worker: WorkerProcess, met: Callable[[RunState], bool]) -> RunState:
        """The run's state once the condition is met or the run has ended."""
        try:
            async with asyncio.timeout(STEP_TIMEOUT):
                while not ((state := await run.state()).status.ended or met(state)):
                    worker.check_alive()
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise PerdureError(f"Run {run.id} got no further in {STEP_TIMEOUT} seconds.") from None
        return state

    async def _read_back(self, run: Run[Any]) -> None:
        out.say("\n", styled("The timeline", "bold"), f" of run {run.id}")
        out.columns(timeline.rows([event async for event in run.events(follow=False)]), indent=1)
        out.say("\n", styled("The ledger", "bold"), ", read back from its file")
        rows = [
            (str(entry.number), entry.kind, entry.order_id, dollars(entry.cents), entry.reference)
            for entry in self._ledger.entries()
        ]
        out.columns(rows, ["ENTRY", "KIND", "ORDER", "AMOUNT", "REFERENCE"], indent=1)
        await run.result()
        if (refunds := len(self._ledger.entries("refund"))) != 1:
            raise PerdureError(f"The ledger shows {refunds} refunds, and should show one.")
        out.say("\n", styled("One crash, one refund.", "bold green"))
