"""Requests to one remote agent, through the official SDK, and what each failure says about a request.

A request raises one of three errors. After `NotExecuted` it has had no effect, and may succeed later. After
`Refusal` the agent has read it and said no. After `OutcomeUnknown` nothing is known.

Each round opens a connection of its own. One that had gone stale would lose a reply for no reason.
"""

import importlib.util
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from perdure.agents.redaction import Redactor, redact_library_logs
from perdure.agents.values import resolved
from perdure.capabilities.a2a.parts import DEDUPLICATES, Json
from perdure.capabilities.remotes import REFUSALS, check_header, to_mask
from perdure.kernel.core.errors import ConfigError, NotExecuted, OutcomeUnknown, PerdureError
from perdure.kernel.core.secrets import is_secret_name, without_values

Headers = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

CARD = "/.well-known/agent-card.json"
CONNECT_TIMEOUT = 10
"""In seconds."""
MAX_REPLY = 32 * 2**20
"""In bytes: room for a few files in base64."""
MAX_ERROR = 2000
"""The characters that are kept of what the agent says is wrong."""
MAX_SEARCHED = 100
"""The newest tasks, among which a lost message is looked for. A page of A2A holds no more."""

_TURNED_AWAY = {**REFUSALS, 404: "Check its URL."}


class Refusal(PerdureError):
    """The agent has refused a request, and would refuse it again."""


class TooLarge(OutcomeUnknown):
    """The reply is over the limit, which asking again will not mend."""


class Remote:
    """Where an agent is, and how to sign in to it. `label` stands for it in messages."""

    def __init__(self, url: str, headers: Headers, timeout: float, label: str) -> None:
        self.card_url = url if url.endswith(".json") else url.rstrip("/") + CARD
        self.label = label
        self._headers = headers
        self._timeout = timeout

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["Connection"]:
        """This reads the card anew, as a deploy may have changed what it promises. Raises `NotExecuted`."""
        check_is_installed()
        import httpx2

        try:
            headers = checked_headers(
                await resolved(self._headers()) if callable(self._headers) else self._headers
            )
        except Exception as error:
            raise NotExecuted(f"{self.label} has no headers. {type(error).__name__}: {error}") from None
        redact_library_logs("httpx2")
        async with httpx2.AsyncClient(
            # A reply that was compressed could be far larger than its bytes.
            headers={**headers, "accept-encoding": "identity"},
            timeout=httpx2.Timeout(self._timeout, connect=CONNECT_TIMEOUT),
            verify=_certificates(),
            event_hooks={"response": [_limit_size]},
        ) as http:
            with Redactor(headers.items()).in_use():
                connection = Connection(self, http, headers)
                await connection.open()
                yield connection


class Connection:
    """Takes and gives the protocol's JSON. What it gives has lost the secrets of the headers."""

    card: Json

    def __init__(self, remote: Remote, http: Any, headers: Mapping[str, str]) -> None:
        self._remote = remote
        self._label = remote.label
        self._http = http
        self._secrets = to_mask(value for name, value in headers.items() if is_secret_name(name))

    @property
    def deduplicates(self) -> bool:
        extensions = self.card.get("capabilities", {}).get("extensions", ())
        return any(each.get("uri") == DEDUPLICATES for each in extensions)

    async def open(self) -> None:
        from a2a.client import ClientConfig, ClientFactory
        from a2a.client.card_resolver import parse_agent_card

        try:
            with self._failures():
                response = await self._http.get(self._remote.card_url)
                parsed = parse_agent_card(response.raise_for_status().json())
                self.card = self._shown(parsed)
                # Only the path is the card's to choose, so that it cannot send the credentials elsewhere.
                home = urlsplit(self._remote.card_url)
                for each in parsed.supported_interfaces:
                    each.url = urlsplit(each.url)._replace(scheme=home.scheme, netloc=home.netloc).geturl()
                config = ClientConfig(
                    streaming=False,
                    polling=True,
                    httpx_client=self._http,
                    supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
                )
                self._client = ClientFactory(config).create(parsed)
        except PerdureError as error:
            raise NotExecuted(f"{error} It was asked only for its card.") from None

    async def send(self, message: Json) -> Json:
        """The reply, which has a `task` or a `message`."""
        from a2a.types import SendMessageRequest
        from google.protobuf.json_format import ParseDict

        request = ParseDict({"message": message}, SendMessageRequest())
        with self._failures():
            [reply] = [each async for each in self._client.send_message(request)]
            return self._shown(reply)

    async def task(self, id: str) -> Json:
        from a2a.types import GetTaskRequest

        with self._failures():
            return self._shown(await self._client.get_task(GetTaskRequest(id=id)))

    async def newest_tasks(self) -> list[Json]:
        """With their histories, if the agent keeps any."""
        from a2a.types import ListTasksRequest

        with self._failures():
            page = await self._client.list_tasks(ListTasksRequest(page_size=MAX_SEARCHED))
            return [self._shown(each) for each in page.tasks]

    async def cancel(self, id: str) -> None:
        from a2a.types import CancelTaskRequest

        with self._failures():
            await self._client.cancel_task(CancelTaskRequest(id=id))

    def _shown(self, message: Any) -> Json:
        from google.protobuf.json_format import MessageToDict

        shown: Json = self._masked(MessageToDict(message))
        return shown

    def _masked(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self._masked(key): self._masked(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self._masked(each) for each in data]
        return without_values(data, self._secrets, "[secret]") if isinstance(data, str) else data

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> PerdureError:
        """The SDK's own texts quote the URL, so they are not passed on. What is not known here is unknown."""
        import httpx2
        from a2a.utils import errors

        cause = error if isinstance(error, httpx2.HTTPError) else error.__cause__ or error
        said = self._masked(str(error))[:MAX_ERROR]
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return NotExecuted(f"{self._label} cannot be reached ({type(cause).__name__}).")
        if isinstance(error, errors.VersionNotSupportedError | errors.ExtensionSupportRequiredError):
            return NotExecuted(f"{self._label} needs another client: {said}")
        refusals = (
            errors.InvalidParamsError,
            errors.InvalidRequestError,
            errors.ContentTypeNotSupportedError,
            errors.MethodNotFoundError,
            errors.TaskNotFoundError,
            errors.TaskNotCancelableError,
            errors.UnsupportedOperationError,
        )
        if isinstance(error, refusals):
            return Refusal(f"{self._label} says: {said}")
        if isinstance(cause, httpx2.HTTPStatusError):
            status = cause.response.status_code
            if status in _TURNED_AWAY:
                return NotExecuted(f"{self._label} answered HTTP {status}. {_TURNED_AWAY[status]}")
            kind = Refusal if status in (400, 413, 415, 422) else OutcomeUnknown
            return kind(f"{self._label} answered HTTP {status}.")
        if isinstance(error, TooLarge):
            return TooLarge(f"{self._label} sent a reply of over {MAX_REPLY:,} bytes.")
        detail = "" if isinstance(cause, httpx2.HTTPError) else f": {said}"
        return OutcomeUnknown(f"{self._label} gave no usable reply ({type(cause).__name__}{detail}).")


async def _limit_size(response: Any) -> None:
    """The HTTP client's response hook."""
    import httpx2

    body = response.stream

    class Limited(httpx2.AsyncByteStream):
        async def __aiter__(self) -> AsyncIterator[bytes]:
            size = 0
            async for chunk in body:
                size += len(chunk)
                if size > MAX_REPLY:
                    raise TooLarge
                yield chunk

        async def aclose(self) -> None:
            await body.aclose()

    response.stream = Limited()


@cache
def _certificates() -> Any:
    """Loading them takes longer than most requests."""
    import httpx2

    return httpx2.create_ssl_context()


def check_is_installed() -> None:
    if not (importlib.util.find_spec("a2a") and importlib.util.find_spec("httpx2")):
        raise ConfigError("It needs the package a2a-sdk. Install Perdure with its [a2a] extra.")


def checked_headers(headers: Any) -> Mapping[str, str]:
    if not isinstance(headers, Mapping):
        raise ConfigError("A2A takes headers= as a dict, or as a function that returns one.")
    for name, value in headers.items():
        check_header(name, value)
    return headers
