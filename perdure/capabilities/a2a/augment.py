"""`A2A`: a remote agent as a tool."""

import asyncio
import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from perdure.agents.signature import checked_identifier
from perdure.capabilities.a2a import call
from perdure.capabilities.a2a.parts import Json
from perdure.capabilities.a2a.remote import (
    CARD,
    CONNECT_TIMEOUT,
    Headers,
    Remote,
    check_is_installed,
    checked_headers,
)
from perdure.kernel.agent.extensions import Augment, Health
from perdure.kernel.core.errors import ConfigError, InvalidInput, NotExecuted, OutcomeUnknown
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import Duration, choice, seconds, whole
from perdure.kernel.tools.tool import Approval, ToolContext, ToolRules, ToolSpec

MAX_DESCRIPTION = 4000
"""The characters of a card that a model is shown."""

_SCHEMA = {
    "type": "object",
    "properties": {
        "message": {
            "type": "string",
            "description": "All that it needs to know, as it remembers no earlier call.",
        }
    },
    "required": ["message"],
    "additionalProperties": False,
}

logger = logging.getLogger("perdure")


class A2A(Augment):
    """Adds one tool, which sends a remote agent a message and gives its result. The run parks meanwhile.

    Args:
        url: The agent's address, under which its card lies, or else that of the card.
        name: The tool's. By default "ask_" and what follows /a2a/ in the URL, or else the host.
        description: What a model is told of it. By default, what its card says.
        headers: Sent with each request. A function, sync or async, is called anew for each, and so can
            renew a token.
        approval: True or an `Approval`, if a person must agree to each call.
        trust: The least trust that may call it.
        timeout: The longest wait for the reply to one request. A task may take any time.
        retries: Further attempts while the agent cannot be reached, or turns the message away.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        description: str | None = None,
        headers: Headers | None = None,
        approval: bool | Approval = False,
        trust: Trust | str = Trust.USER,
        timeout: Duration = 120,
        retries: int = 0,
    ) -> None:
        _check_url(url)
        if not isinstance(approval, bool | Approval):
            raise ConfigError(f"A2A has approval={approval!r}. Give a bool or an Approval.")
        self._name = checked_identifier(name or _default_name(url), "An A2A tool")
        self._description = description
        self._remote = Remote(
            url,
            headers if callable(headers) else dict(checked_headers(headers or {})),
            seconds(timeout, "A2A(timeout=)", ConfigError),
            f"A2A {self._name.removeprefix('ask_')}",
        )
        self._approval = approval if isinstance(approval, Approval) else Approval() if approval else None
        self._rules = ToolRules(
            trust=choice(Trust, trust, "A2A(trust=)", ConfigError),
            retries=whole(retries, "A2A(retries=)", 0, 10**6, ConfigError),
        )
        self._describe("Send a message to a remote agent, and get its answer.")

    @property
    def name(self) -> str:
        """What errors and `rt.health()` call the remote agent."""
        return self._remote.label

    @property
    def tool(self) -> "RemoteTool":
        """For a workflow: `await ctx.call(remote.tool, message="...")`."""
        tool: RemoteTool = self.tools[0]
        return tool

    async def start(self) -> None:
        """A worker starts without the agent, as two deployments may call each other."""
        check_is_installed()
        if not (health := await self.health()).ok:
            logger.warning("%s Its tool is offered all the same.", health.detail)

    async def health(self) -> Health:
        """Fetch the remote agent's card, and report whether that worked."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT), self._remote.connected() as connection:
                self._learn(connection.card)
        except NotExecuted as error:
            return Health(False, str(error))
        except TimeoutError:
            return Health(False, f"{self.name} gave no card in {CONNECT_TIMEOUT} s.")
        return Health()

    def _learn(self, card: Json) -> None:
        lines = [card.get("description", "")]
        for skill in card.get("skills", ()):
            about = skill.get("description", "").removeprefix(lines[0]).strip()
            lines += [f"{skill.get('name', 'A skill')}: {about}"] if about else []
        if described := "\n".join(lines).strip():
            self._describe(described[:MAX_DESCRIPTION])

    def _describe(self, description: str) -> None:
        spec = ToolSpec(self._name, self._description or description, _SCHEMA)
        if not self.tools or self.tool.spec != spec:
            self.tools = [RemoteTool(spec, self._rules, self._approval, self._remote, self._learn)]


class RemoteTool:
    """The `Tool` of an `A2A`. `on_card` is given the agent's card whenever a call has read it."""

    def __init__(
        self,
        spec: ToolSpec,
        rules: ToolRules,
        approval: Approval | None,
        remote: Remote,
        on_card: Callable[[Json], None],
    ) -> None:
        self.spec = spec
        self.rules = rules
        self._approval = approval
        self._remote = remote
        self._on_card = on_card

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """A model gives text. A workflow may also give JSON data."""
        message = arguments.get("message")
        if arguments.keys() != {"message"} or message in (None, ""):
            raise InvalidInput(f"{self.spec.name} takes one argument, message, which must not be empty.")
        try:
            return {"message": json.loads(json.dumps(message, allow_nan=False))}
        except (TypeError, ValueError):
            raise InvalidInput(f"The message for {self.spec.name} must be text or plain JSON data.") from None

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        return self._approval

    def first_state(self, idempotency_key: str, is_retry: bool) -> Json:
        return call.first_state(idempotency_key, is_retry)

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        remote_call = self._call(ctx)
        try:
            return await remote_call.round(arguments["message"])
        finally:
            if remote_call.card:
                self._on_card(remote_call.card)

    async def cancel(self, ctx: ToolContext[Any]) -> None:
        await self._call(ctx).cancel()

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        raise OutcomeUnknown  # the call's own rounds have looked already

    def _call(self, ctx: ToolContext[Any]) -> call.RemoteCall:
        assert ctx.resumed is not None, "the runtime gives it the first state"
        return call.RemoteCall(self._remote, ctx.resumed)


def _check_url(url: Any) -> None:
    """No message quotes it, as it may hold a secret."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError("A2A needs a URL such as https://example.com/a2a/support.")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise ConfigError("The URL of an A2A agent takes no query or password. Put credentials in headers=.")


def _default_name(url: str) -> str:
    """The rest of a path is left out, as it may be a secret."""
    parts = urlsplit(url.removesuffix(CARD))
    named = re.search(r"/a2a/([\w-]+)/?$", parts.path)
    return "ask_" + re.sub(r"[^A-Za-z0-9_-]", "_", named[1] if named else parts.hostname or "")[:60]
