"""Asking the person at the terminal to settle a request."""

import asyncio
from collections.abc import Mapping
from typing import Any, Literal, Protocol

from perdure.agents.arriving import from_keyboard
from perdure.fabric.internals import Request
from perdure.fabric.run import MAX_LISTED
from perdure.kernel.core.errors import AlreadySettled, InvalidInput
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.cli import answers, options, views
from perdure.serving.cli.keyboard import Keyboard
from perdure.serving.cli.terminal import err

POLL_SECONDS = 0.25
"""How often an open question checks whether its request was settled elsewhere: soon enough to seem instant.
"""


class RequestClient(Protocol):
    """Lists and settles requests: a `Runtime`, or a client of a gateway."""

    async def requests(self, *, run_id: str, limit: int) -> list[Request]: ...
    async def approve(self, id: str, *, arguments: Mapping[str, Any] | None = None) -> None: ...
    async def deny(self, id: str, reason: str) -> None: ...
    async def answer(self, id: str, value: Any) -> None: ...
    async def resolve(
        self, id: str, outcome: Literal["done", "retry", "failed"], *, result: Any = None
    ) -> None: ...


class RequestPrompt:
    """Shows a request, asks for the decision until it is valid, and sends it."""

    def __init__(self, client: RequestClient, keyboard: Keyboard | None = None) -> None:
        self._client = client
        self._keyboard = keyboard or Keyboard()
        self._questions = {
            RequestKind.APPROVAL: self._approval,
            RequestKind.DOUBT: self._doubt,
            RequestKind.QUESTION: self._question,
        }

    async def settle(self, request: Request) -> bool:
        """Ask until the request is closed, here or elsewhere.

        Gives False if the person leaves it for later.
        """
        views.describe_request(err, request)
        asking = asyncio.create_task(self._ask(request))
        try:
            while not (await asyncio.wait([asking], timeout=POLL_SECONDS))[0]:
                if not await self._is_open(request):
                    break
        finally:
            asking.cancel()
            await asyncio.wait([asking])
        if asking.cancelled():
            err.say("That request is no longer open.")
            return True
        return asking.result()

    async def _is_open(self, request: Request) -> bool:
        still = await self._client.requests(run_id=request.run_id, limit=MAX_LISTED)
        return any(each.id == request.id for each in still)

    async def _ask(self, request: Request) -> bool:
        while True:
            try:
                await self._questions[request.kind](request)
            except InvalidInput as error:
                err.say(str(error))
                continue
            except AlreadySettled as error:
                err.say(str(error))
            except EOFError:
                return False
            return True

    async def _approval(self, request: Request) -> None:
        match await self._choose("Approve?", "yes", "no", "edit"):
            case "yes":
                await self._client.approve(request.id)
            case "no":
                await self._client.deny(
                    request.id, await self._keyboard.ask("Reason for the model (optional):")
                )
            case "edit":
                typed = await self._keyboard.ask("Approve with these arguments changed (JSON):")
                await self._client.approve(request.id, arguments=options.edits(typed))

    async def _doubt(self, request: Request) -> None:
        match await self._choose("Check what came of it.", "done", "retry", "failed"):
            case "done":
                typed = await self._keyboard.ask("Its result (JSON or text, optional):")
                await self._client.resolve(request.id, "done", result=from_keyboard(typed) if typed else None)
            case "retry":
                await self._client.resolve(request.id, "retry")
            case "failed":
                await self._client.resolve(request.id, "failed")

    async def _question(self, request: Request) -> None:
        while not (typed := await self._keyboard.ask("Your answer (Ctrl-D for later):")):
            pass
        await self._client.answer(request.id, answers.read(typed, request.schema))

    async def _choose(self, question: str, *choices: str) -> str:
        """Ask for one of `choices`, or its first letter.

        There is no default, so that a stray Enter decides nothing. "later" raises `EOFError`, as Ctrl-D does.
        """
        choices += ("later",)
        menu = ", ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
        while True:
            typed = (await self._keyboard.ask(f"{question} {menu}:")).lower()
            chosen = next((choice for choice in choices if typed in (choice, choice[0])), None)
            if chosen == "later":
                raise EOFError
            if chosen:
                return chosen
