"""Credentials that expire, and so are asked for before each request."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from pydantic import SecretStr

from perdure.kernel.core.errors import ModelError

KeyFunction = Callable[[], str | SecretStr | Awaitable[str | SecretStr]]
ApiKey = str | SecretStr | KeyFunction
Sign = Callable[[str, bytes], Mapping[str, str]]
"""From a request's URL and body to the headers that let it in. It may block."""

FETCH_SECONDS = 60
"""The longest wait for credentials. A cloud's library may try several sources, each with its own retries."""
HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")


class Credentials(Protocol):
    identity: str
    """The same in every worker that has these credentials, however often they are renewed."""
    advice: str

    async def headers(self, url: str, body: bytes) -> Mapping[str, str]: ...


class FunctionKey:
    """`api_key=fn`. Only the function knows when its key expires, so it is asked at each request."""

    advice = "Check the function that is given as api_key=."

    def __init__(self, function: KeyFunction) -> None:
        self._function = function
        self.identity = getattr(function, "__qualname__", type(function).__qualname__)

    async def headers(self, url: str, body: bytes) -> Mapping[str, str]:
        key: object
        if inspect.iscoroutinefunction(self._function):
            key = self._function()
        else:
            key = await asyncio.to_thread(self._function)
        if inspect.isawaitable(key):
            key = await key
        if isinstance(key, SecretStr):
            key = key.get_secret_value()
        if not isinstance(key, str):
            raise TypeError(f"it returned {type(key).__name__}, and a key is text")
        if not HEADER_VALUE.fullmatch(key.strip()):
            raise ValueError("it returned no key that HTTP allows")
        return {"Authorization": f"Bearer {key.strip()}"}


class CloudIdentity:
    """What a cloud's own library finds, keeps and renews. `load` is called at the first request."""

    def __init__(self, load: Callable[[], Sign], advice: str, identity: str = "") -> None:
        self.identity = identity
        self.advice = advice
        self._load = load
        self._sign: Sign | None = None
        # With one thread a token is fetched once, however many calls wait for it, and a token service
        # that hangs cannot use up the threads that the rest of the process shares.
        self._thread = ThreadPoolExecutor(1, "perdure-credentials")

    async def headers(self, url: str, body: bytes) -> Mapping[str, str]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._signed, url, body)

    def _signed(self, url: str, body: bytes) -> Mapping[str, str]:
        self._sign = self._sign or self._load()
        return self._sign(url, body)


async def fresh_headers(credentials: Credentials, url: str, body: bytes) -> Mapping[str, str]:
    """Raises `ModelError`."""
    deadline = asyncio.timeout(FETCH_SECONDS)
    try:
        async with deadline:
            return await credentials.headers(url, body)
    except Exception as error:
        cause = (
            f"none came in {FETCH_SECONDS} s" if deadline.expired() else f"{type(error).__name__}: {error}"
        )
        # As `reached` is false, the engine waits this out only if the model's server has answered before.
        # So an outage of the token service costs no run, and missing credentials fail after three tries.
        raise ModelError(
            f"could not get its credentials: {' '.join(cause.split()).rstrip('.')}. {credentials.advice}",
            "model_auth",
            retryable=True,
            reached=False,
        ) from None
