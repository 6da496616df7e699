"""One call of a model, in whatever wire format.

A request becomes a `Prompt` that holds only what this provider accepts. A subclass writes that as a body, and
its `Reader` builds the reply from the stream. Invariants:

- A reply counts only if its stream reached the format's own end, so a tool is never called with arguments
  that were cut off.
- Every failure of the server is a `ModelError` without secrets. Retrying is left to the engine, which logs
  each attempt.
"""

import importlib.util
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from perdure.infrastructure.providers import sanitize, schemas
from perdure.infrastructure.providers.connection import Connection, http_client
from perdure.infrastructure.providers.credentials import ApiKey, Credentials, fresh_headers
from perdure.infrastructure.providers.endpoint import (
    Endpoint,
    Variables,
    endpoint_of,
    find_endpoint,
    without_credentials,
)
from perdure.infrastructure.providers.errors import unavailable
from perdure.infrastructure.providers.pricing import Bill, Price, listed_cost, listed_window
from perdure.infrastructure.providers.prompt import Prompt, beginning, offered_tools
from perdure.infrastructure.providers.refusals import MAX_IMAGES, generate_with_attachments
from perdure.infrastructure.providers.reply import Decoder, Reader, Reply, without_repeated_calls
from perdure.infrastructure.providers.server_events import EventDecoder
from perdure.infrastructure.providers.transcript import Transcript
from perdure.kernel.core.content import ToolUse
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.core.options import Duration, seconds, whole
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec

CONNECT_SECONDS = 10.0
"""A server that is up accepts a connection at once, however long its reply then takes."""
T = TypeVar("T")

MAX_ERROR_CHARS = 1_000
"""A server may quote the whole request in its error. The end is kept too, since our advice is there."""
MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError)
"""What an event of the wrong shape raises. That is the server's failure, and no crash of ours."""
SCHEMA_REFUSED = re.compile(r"schema|grammar|(response_|output_config\.|output |text\.)format", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Reseller:
    """A service that speaks another provider's wire format, by each of its names."""

    name: str
    """What comes before the colon in "provider:name"."""
    extra: str
    in_price_list: str
    in_traces: str


class StreamingModel(ABC):
    """What the wire formats share. A subclass writes the request's body and reads the events."""

    _provider: ClassVar[str]
    """Whose wire format this is."""
    _reseller: ClassVar[Reseller | None] = None
    _package: ClassVar[str]
    """The SDK. An extra of the same name installs it."""
    _client_classes: ClassVar[tuple[str, ...]]
    """The SDK's classes that `client=` may be."""
    _path: str
    _variables: Variables
    _parts_refused: ClassVar[re.Pattern[str]]
    """Matches the provider's refusal of the parts that it made earlier."""
    _label: ClassVar[re.Pattern[str]] = sanitize.NAME
    """Matches the ids of tool calls that the provider accepts."""
    _follows_references: ClassVar[bool] = True
    """Whether the provider resolves `$ref` in a tool's schema."""
    _max_images: ClassVar[int] = MAX_IMAGES
    _parts_suit_every_model: ClassVar[bool] = False
    """Whether one model's signed parts, such as its thinking, may be sent to the provider's other models."""

    def __init__(
        self,
        name: str,
        *,
        api_key: ApiKey | None = None,
        base_url: str | None = None,
        price: Price | None = None,
        context_window: int | None = None,
        timeout: Duration = 600,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
    ) -> None:
        """A client for the model that its provider calls `name`.

        Raises `ConfigError` for a wrong argument, or if the provider's extra is not installed.

        Args:
            api_key: A string, a `SecretStr`, or a function that gives the key. By default, from the
                environment.
            base_url: The server's address, in place of the provider's own.
            price: What its tokens cost, in place of the listed price.
            context_window: The tokens that a request and its reply can take, in place of the listed number.
            timeout: Bounds each silence of the server, not the whole reply.
            headers: Sent with each request.
            client: A client of the provider's SDK, in place of `api_key`, `base_url` and `headers`.
        """
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"The name of a model is {name!r}. Give the name that its provider uses.")
        if price is not None and not isinstance(price, Price):
            raise ConfigError(f"The price of the model {name} is {price!r}. Give a Price(input, output).")
        if context_window is not None:
            whole(context_window, f"The context window of the model {name}", 1, 10**9, ConfigError)
            self.context_window = context_window
        self.name = name
        self.price = price
        self._timeout = seconds(timeout, f"The timeout of the model {name}", ConfigError)
        self._given_client = client
        self._check_installed(self._package, "genai_prices")
        if client is None:
            self._check_installed("aiohttp")
            self._endpoint = self._find_endpoint(base_url, api_key, headers or {})
        elif api_key is None and base_url is None and headers is None:
            self._endpoint = self._endpoint_of(client)
        else:
            raise ConfigError(
                f"The model {name} has client=, so give its key, URL and headers to that client."
            )
        self._connection = Connection(self._package, self._open, self._timeout, borrowed=client is not None)
        self.qualified_name = f"{self._reseller.name if self._reseller else self._provider}:{name}"
        self._memo_key = (type(self), name, self._endpoint.url)
        self.server_url = self._endpoint.url
        self.key_digest = self._endpoint.key_digest

    def _check_installed(self, *modules: str) -> None:
        for module in modules:
            try:
                found = importlib.util.find_spec(module)
            except ModuleNotFoundError:  # the package above a dotted name
                found = None
            if found is None:
                extra = self._reseller.extra if self._reseller else self._package.replace("_", "-")
                raise ConfigError(
                    f"The model {self.name} needs the package {module}, which is not installed. "
                    f"Install Perdure with its [{extra}] extra."
                )

    def _find_endpoint(
        self, base_url: str | None, api_key: ApiKey | None, headers: Mapping[str, str]
    ) -> Endpoint:
        return find_endpoint(self.name, self._variables, base_url, api_key, headers, self._usual_credentials)

    def _usual_credentials(self) -> Credentials | None:
        """What lets a request in when there is no key."""
        return None

    def _endpoint_of(self, client: Any) -> Endpoint:
        if not any(kind.__name__ in self._client_classes for kind in type(client).__mro__):
            raise ConfigError(
                f"The client of the model {self.name} is {type(client).__name__}, and {type(self).__name__} "
                f"takes {' or '.join(self._client_classes)}. Give that, or use the class for this client."
            )
        return endpoint_of(client, client.base_url)

    @property
    def provider(self) -> str:
        """The provider's name, as traces give it."""
        return self._reseller.in_traces if self._reseller else self._provider

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self._endpoint.url!r})"

    @cached_property
    def context_window(self) -> int | None:
        """The tokens that a request and its reply can take, or None if that is neither given nor listed."""
        return listed_window(self.name, self._seller())

    @property
    def priced(self) -> bool:
        """Whether a price is known before any call."""
        return self.cost_of(Usage()) is not None

    def cost_of(self, usage: Usage) -> float | None:
        """What these tokens would cost, in US dollars."""
        return self.price.of(usage) if self.price else listed_cost(Bill(usage), self.name, self._seller())

    async def prepare(self) -> None:
        """Load the SDK and the price list, so that `context_window` or `priced` does not hold up the loop."""
        await self._connection.prepare()

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        """Make one attempt, and pass the reply's text to `on_text` as it arrives. Raises `ModelError`."""
        model = f"{self.qualified_name} at {self.server_url}"
        return await generate_with_attachments(self._generate, model, request, on_text, self._max_images)

    async def _generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        return await self._explained(self._generate_with_fallbacks(request, on_text))

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """Another request to the same server, such as for embeddings. Raises `ModelError`."""
        return await self._explained(self._post(path, json.dumps(body).encode()))

    async def _post(self, path: str, body: bytes) -> Any:
        async with self._authorized(path, body) as options:
            return await self._connection.post(path, body, options)

    @asynccontextmanager
    async def _authorized(self, path: str, body: bytes) -> AsyncIterator[Callable[[Any], Mapping[str, Any]]]:
        """Yield what gives one request's options, with fresh credentials if they are such as expire."""
        credentials = self._endpoint.credentials
        headers = await fresh_headers(credentials, self._endpoint.url + path, body) if credentials else {}
        try:
            yield lambda sdk: self._request_options(sdk, headers)
        except ModelError as error:
            without_credentials(error, headers)
            raise

    async def _explained(self, call: Awaitable[T]) -> T:
        """Await the call, and give its `ModelError` the model's name and address, with secrets hidden."""
        try:
            return await call
        except ModelError as error:
            said = sanitize.text(self._endpoint.hide_secrets(str(error)))
            if len(said) > MAX_ERROR_CHARS:
                said = f"{said[: MAX_ERROR_CHARS - 200]} ... {said[-200:]}"
            place = f" at {self._endpoint.url}" if self._endpoint.url else ""
            failure = ModelError(
                f"The model {self.name}{place} {said}",
                error.code,
                retryable=error.retryable,
                retry_after=error.retry_after,
                reached=error.reached,
            )
        # Raised out here, it has no context: the SDK's own error may quote a secret.
        raise failure

    async def aclose(self) -> None:
        """Close this event loop's connections. The model stays usable."""
        await self._connection.aclose()

    @abstractmethod
    def _client(self, sdk: Any, **settings: Any) -> Any:
        """The SDK's client."""

    @abstractmethod
    def _body(self, prompt: Prompt) -> dict[str, Any]:
        """The request, in which None and empty values stand for fields to leave out."""

    @abstractmethod
    def _reader(self, options: GenerationOptions) -> Reader: ...

    @abstractmethod
    def _enforceable(self, schema: Mapping[str, Any], *, with_tools: bool) -> schemas.Schema | None:
        """The output's schema as the provider can enforce it, if it can."""

    def _decoder(self) -> Decoder:
        return EventDecoder()

    def _request_options(self, sdk: Any, credentials: Mapping[str, str]) -> dict[str, Any]:
        if self._given_client is not None:
            return {"max_retries": 0}  # or its tries would multiply the engine's
        if self._provider == self._package and not self._reseller:
            return {"headers": credentials}
        # The SDK adds headers from its own variables, which are for its maker's servers alone.
        lines = os.getenv(f"{self._package.upper()}_CUSTOM_HEADERS", "").split("\n")
        custom = filter(None, (line.partition(":")[0].strip() for line in lines))
        ours = {name.title() for name in (*self._endpoint.headers, *credentials)}
        names = ("Authorization", "OpenAI-Organization", "OpenAI-Project", *custom)
        return {
            "headers": {name: sdk.Omit() for name in names if name.title() not in ours} | dict(credentials)
        }

    def _seller(self) -> Mapping[str, str]:
        """How genai-prices is to find the provider whose prices apply."""
        return {"provider_id": self._reseller.in_price_list if self._reseller else self._provider}

    def _open(self, sdk: Any) -> Any:
        if self._given_client is not None:
            return self._given_client
        return self._client(
            sdk,
            # The real one is among the headers. Given none, an SDK would look for its own.
            api_key="unused",
            base_url=self._endpoint.url,
            default_headers=self._endpoint.headers,
            timeout=sdk.Timeout(None, connect=min(self._timeout, CONNECT_SECONDS)),
            max_retries=0,
            http_client=http_client(sdk),
        )

    async def _generate_with_fallbacks(
        self, request: LLMRequest, on_text: Callable[[str], None]
    ) -> LLMResponse:
        """Call the model, and call again without the earlier parts or the schema if it refuses those.

        The engine's retries could not help there, because they would send the same bytes.
        """
        afresh = False
        enforce = True
        sent_text = False

        def send_text(text: str) -> None:
            nonlocal sent_text
            sent_text = True
            on_text(text)

        # Taken out while it is in use, as middleware may make two requests at once.
        prompt = request.memo.pop(self._memo_key, None)
        if prompt and prompt.can_extend_to(request):
            prompt.transcript.extend_to(request.messages)
        else:
            prompt = self._prompt(request, afresh=afresh, enforce=enforce)
        body = self._encode(prompt)
        while True:
            try:
                reply = await self._stream(body, self._reader(request.options), send_text)
                if enforce and not afresh:
                    request.memo[self._memo_key] = prompt
                return self._response(reply, request, prompt)
            except ModelError as error:
                if sent_text or error.retryable or error.code != "model_error":
                    raise
                afresh = afresh or bool(self._parts_refused.search(str(error)))
                enforce = enforce and not SCHEMA_REFUSED.search(str(error))
                prompt = self._prompt(request, afresh=afresh, enforce=enforce)
                refused = body
                body = self._encode(prompt)
                if body == refused:
                    raise

    def _prompt(self, request: LLMRequest, *, afresh: bool, enforce: bool) -> Prompt:
        tools = offered_tools(request.tools, self._provider, self._follows_references)
        system = sanitize.text(request.system) if request.system.strip() else ""
        schema = None
        # The loop states the schema in the instructions too, so one that is not enforced is still asked for.
        if enforce and request.output_schema is not None:
            schema = self._enforceable(request.output_schema, with_tools=bool(tools))
        model = "" if self._parts_suit_every_model else self.name
        entries = [definition(tool) or [tool.name, tool.description, tool.schema] for tool in tools]
        head = [model, system, schema, entries]
        # Two servers that speak one format are two providers.
        provider = f"{self._provider}@{self._endpoint.host}"
        transcript = Transcript(
            provider, head, self._label, afresh=afresh, stand_ins=schemas.stand_ins(tools)
        )
        transcript.extend_to(request.messages)
        return Prompt(system, tools, schema, transcript, request.options, beginning(request))

    def _encode(self, prompt: Prompt) -> bytes:
        body = _merged(
            present(**{"model": self.name, "stream": True} | self._body(prompt)), prompt.options.extra
        )
        try:
            return prompt.encoder.encode(body)
        except (TypeError, ValueError) as error:
            raise ModelError(f"cannot be sent its options: {error}. Give only JSON values.") from None

    async def _stream(self, body: bytes, reader: Reader, on_text: Callable[[str], None]) -> Reply:
        decoder = self._decoder()
        async with (
            self._authorized(self._path, body) as options,
            aclosing(self._connection.stream(self._path, body, options, lambda: decoder.is_done)) as chunks,
        ):
            async for chunk in chunks:
                texts: list[str] = []
                try:
                    for event in decoder.feed(chunk):
                        texts.append(reader.feed(event))
                except MISSHAPEN as error:
                    raise _unreadable(error) from None
                finally:  # also before an error event, as what has been written is paid for
                    if text := "".join(texts):
                        on_text(text)
        try:
            return reader.finish()
        except MISSHAPEN as error:
            raise _unreadable(error) from None

    def _response(self, reply: Reply, request: LLMRequest, prompt: Prompt) -> LLMResponse:
        blocks = (
            schemas.with_real_names(block, request.tools, prompt.tools)
            if isinstance(block, ToolUse)
            else block
            for block in without_repeated_calls(reply.blocks)
        )
        usage = replace(reply.bill.usage if reply.bill else Usage(), cost=self._cost(reply))
        offered = {definition(tool)["type"]: tool.name for tool in prompt.tools if tool.hosted}
        used = (
            next((offered[full] for full in offered if full.startswith(kind)), "") for kind in reply.hosted
        )
        stamped = tuple(map(prompt.transcript.stamp, blocks))
        return LLMResponse(
            stamped, reply.stop, usage, reply.model or self.name, hosted=tuple(filter(None, used))
        )

    def _cost(self, reply: Reply) -> float | None:
        if reply.bill is None:
            return 0.0 if self.price and self.price.free else None
        if self.price:
            return self.price.of(reply.bill.usage)
        if reply.bill.cost is not None:
            return reply.bill.cost
        costs = (listed_cost(reply.bill, name, self._seller()) for name in self._priced_as(reply) if name)
        return next((cost for cost in costs if cost is not None), None)

    def _priced_as(self, reply: Reply) -> tuple[str, str]:
        """The names to look for in the price list, in order."""
        # The reply names the model behind an alias, though sometimes by a date too new to be listed.
        return reply.model, self.name


def definition(tool: ToolSpec) -> dict[str, Any]:
    """A copy of the provider's own entry for an offered tool. An ordinary tool has an empty one."""
    return dict(sanitize.data(tool.native.data)) if tool.native else {}


def present(**fields: Any) -> dict[str, Any]:
    """The fields that have a value. Zero and False are values."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(body)
    for key, value in extra.items():
        ours = merged.get(key)
        merged[key] = (
            _merged(ours if isinstance(ours, dict) else {}, value) if isinstance(value, Mapping) else value
        )
    return merged


def _unreadable(error: Exception) -> ModelError:
    return unavailable(f"sent an event that cannot be read ({error!r})")
