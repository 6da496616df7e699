"""The one place that turns settings into a wired `Runtime`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any, TypeVar, Unpack

from perdure.fabric.requests import Request
from perdure.fabric.runtime import Runtime, StartOptions
from perdure.fabric.services import Services
from perdure.fabric.store import Store
from perdure.fabric.worker import Worker, WorkerOptions
from perdure.infrastructure.clock import SystemClock
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.providers.resolve import resolve
from perdure.infrastructure.settings import Settings, load
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError, PerdureError, RunPaused
from perdure.kernel.core.options import Duration
from perdure.kernel.llm.client import LLMClient
from perdure.kernel.runtime.backend import Backend, Clock

__all__ = ["Settings", "connect", "open_backend", "plain", "run"]

T = TypeVar("T")

plain = JsonCodec(0).plain
"""Any stored value as strict JSON data, with secrets masked."""

_URLS = "memory://, sqlite:///relative/path.db or sqlite:////absolute/path.db"


def open_backend(url: str) -> AbstractAsyncContextManager[Backend]:
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if separator and scheme == "memory" and not rest:
        from perdure.infrastructure.in_memory import InMemoryBackend

        return nullcontext(InMemoryBackend())
    if separator and scheme in ("sqlite", "sqlite+aiosqlite"):
        from perdure.infrastructure.sqlite import SqliteBackend

        if not rest.startswith("/") or rest[1:] in ("", ":memory:") or "?" in rest or "\0" in rest:
            raise ConfigError(
                f"A SQLite URL names a file after three slashes, and has no options. Use {_URLS}."
            )
        return SqliteBackend(rest[1:])
    # The rest of the URL may hold a password.
    problem = f"The URL's scheme {scheme[:20]!r} is not known" if separator else "The URL has no scheme"
    raise ConfigError(f"{problem}. Use {_URLS}.")


@asynccontextmanager
async def connect(
    url: str | Backend | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    worker: bool = True,
    deps: Any = None,
    concurrency: int | None = None,
    lease: Duration | None = None,
    clock: Clock | None = None,
    on_request: Callable[[Request], Any] | None = None,
    redact: Callable[[str], str] | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
) -> AsyncIterator[Runtime]:
    """Open a database, and work on its runs in the background until the block is left.

    Args:
        url: A URL, or an open `Backend`. By default `PERDURE_URL`, then `perdure.toml`, then a SQLite file.
        agents: The agents whose runs this process executes.
        worker: With False, this is a client that executes nothing.
        deps: What tools get as `ctx.deps`: a value, or a function of the `RunMeta`. It is never stored.
        concurrency: The runs executed at once. 100 unless a setting says otherwise.
        lease: How long this worker keeps its runs if it goes silent. 8 s unless a setting says otherwise.
        on_request: Told of each new request, at least once.
        redact: Rewrites the text of errors before it is stored or shown to a model.
    """
    backend = url if isinstance(url, Backend) else None
    chosen = load(settings, url=None if backend else url, concurrency=concurrency, lease=lease)
    registry = _registry(agents)
    async with AsyncExitStack() as stack:
        resolve_model = _model_resolver(stack)
        for agent in registry.values() if worker else ():
            for model in agent.profile.models:
                resolve_model(model)
        backend = backend or await stack.enter_async_context(open_backend(chosen.url))
        store = Store(backend, JsonCodec(chosen.max_value_bytes), clock or SystemClock(), chosen.poll)
        stack.push_async_callback(store.close)
        services = Services(
            store=store,
            agents=registry,
            resolve_model=resolve_model,
            deps=deps,
            on_request=on_request,
            redact=redact,
        )
        stack.push_async_callback(services.close)
        yield Runtime(
            services, await stack.enter_async_context(_working(services, chosen)) if worker else None
        )


@asynccontextmanager
async def _working(services: Services, settings: Settings) -> AsyncIterator[Worker]:
    options = WorkerOptions(
        concurrency=settings.concurrency,
        lease=settings.lease,
        keep_parked=settings.keep_parked,
        drain=settings.drain,
        stuck_after=settings.stuck_after,
    )
    worker, patient = Worker(services, options), False
    try:
        await worker.start()
        yield worker
        patient = True
    finally:
        await worker.stop(patient=patient)


def _registry(agents: Iterable[AgentProtocol[Any]]) -> dict[str, AgentProtocol[Any]]:
    registry: dict[str, AgentProtocol[Any]] = {}
    for agent in [agents] if isinstance(agents, AgentProtocol | str) else agents:
        if not isinstance(agent, AgentProtocol):
            raise ConfigError(f"agents= holds {agent!r}, which is no agent. Give Agents or workflows.")
        if registry.setdefault(agent.name, agent) is not agent:
            raise ConfigError(f"Two agents are named {agent.name}. Rename one.")
    return registry


def _model_resolver(stack: AsyncExitStack) -> Callable[[str], LLMClient]:
    clients: dict[str, Any] = {}

    async def close() -> None:
        for client in clients.values():
            await client.aclose()

    def resolve_once(model: str) -> LLMClient:
        client: LLMClient = clients.get(model) or clients.setdefault(model, resolve(model))
        return client

    stack.push_async_callback(close)
    return resolve_once


def run(
    agent: AgentProtocol[T], input: Any = None, url: str | None = None, **options: Unpack[StartOptions]
) -> T:
    """Run an agent to its end, from a script. Raises `RunPaused` if a person is needed."""

    async def main() -> T:
        async with connect(url, agents=[agent]) as rt:
            started = await rt.start(agent, input, **options)
            state = await started.wait(ahead=True)
            if not state.paused:
                return await started.result()
        behind = "" if state.id == started.id else f"Run {started.id} is queued behind run {state.id}. "
        needs = "; ".join(f"{each.kind} ({each.command})" for each in state.requests) or state.reason
        again = f"Then run it again with id={started.id!r}, or start a worker."
        raise RunPaused(f"{behind}Run {state.id} needs a person: {needs}. {again}", state.id, state.requests)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise PerdureError(
            "perdure.run blocks, so it cannot be used in async code. Use `async with perdure.connect()`."
        )
    return asyncio.run(main())
