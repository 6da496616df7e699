"""A model on a server: its settings and price, and the requests that reach it with its credentials."""

import importlib.util
import json
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from perdure.infrastructure.providers import sanitize
from perdure.infrastructure.providers.connection import Connection, http_client
from perdure.infrastructure.providers.credentials import ApiKey, Credentials, fresh_headers
from perdure.infrastructure.providers.endpoint import (
    Endpoint,
    Variables,
    endpoint_of,
    find_endpoint,
    without_credentials,
)
from perdure.infrastructure.providers.pricing import Bill, Price, listed_cost, listed_window
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.core.options import Duration, seconds, whole
from perdure.kernel.core.usage import Usage

CONNECT_SECONDS = 10.0
"""A server that is up accepts a connection at once, however long its reply then takes."""
MAX_ERROR_CHARS = 1_000
"""A server may quote the whole request in its error. The end is kept too, since our advice is there."""

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Reseller:
    """A service that speaks another provider's wire format, by each of its names."""

    name: str
    """What comes before the colon in "provider:name"."""
    extra: str
    in_price_list: str
    in_traces: str


class ServedModel(ABC):
    """What a chat (`StreamingModel`) and an embedder need of a provider, whatever they then send."""

    _provider: ClassVar[str]
    """Whose wire format this is."""
    _reseller: ClassVar[Reseller | None] = None
    _package: ClassVar[str]
    """The SDK. An extra of the same name installs it."""
    _client_classes: ClassVar[tuple[str, ...]]
    """The SDK's classes that `client=` may be."""
    _variables: Variables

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
