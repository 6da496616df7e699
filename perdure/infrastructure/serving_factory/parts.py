"""The parts of a runtime that `connect`, `evaluate` and `enqueue` all build alike."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from perdure.fabric import telling
from perdure.fabric.run import RunState
from perdure.fabric.services import Services
from perdure.fabric.storage.hash_chain import HashChain
from perdure.fabric.storage.store import Store
from perdure.fabric.workers.worker import Worker, WorkerOptions
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.providers.pydantic_ai import PydanticAIModel
from perdure.infrastructure.providers.resolve import resolve
from perdure.infrastructure.wiring.clock import SystemClock
from perdure.kernel.llm.client import ForeignModel, LLMClient
from perdure.kernel.runtime.backend import Backend, Clock
from perdure.kernel.runtime.telemetry import Monitoring


@asynccontextmanager
async def open_store(
    backend: Backend, settings: Settings, clock: Clock | None = None, observing: Monitoring | None = None
) -> AsyncIterator[Store]:
    codec = JsonCodec(settings.max_value_bytes)
    store = Store(backend, codec, clock or SystemClock(), settings.poll, hash_chain(settings), observing)
    try:
        await store.database_time()
        yield store
    finally:
        await store.close()


def hash_chain(settings: Settings) -> HashChain:
    return HashChain(None if settings.audit_key is None else settings.audit_key.get_secret_value())


@asynccontextmanager
async def working(
    services: Services, settings: Settings, own_only: bool, on_trouble: Callable[[RunState], Any] | None
) -> AsyncIterator[Worker]:
    post = None
    if settings.webhook:
        from perdure.infrastructure import webhook  # urllib is slow to import

        post = partial(webhook.post, settings.webhook)
    options = WorkerOptions(
        concurrency=settings.concurrency,
        lease=settings.lease,
        keep_parked=settings.keep_parked,
        drain=settings.drain,
        stuck_after=settings.stuck_after,
        retention=settings.retention,
        own_only=own_only,
        listeners=telling.listeners(services, on_trouble, post),
    )
    worker, patient = Worker(services, options), False
    try:
        await worker.start()
        yield worker
        patient = True
    finally:
        await worker.stop(patient=patient)


def model_resolver(stack: AsyncExitStack) -> Callable[[str | ForeignModel], LLMClient]:
    """A function from "provider:name" to a client. Each client is made once, and closed with the stack."""
    clients: dict[str, Any] = {}

    async def close() -> None:
        for client in clients.values():
            await client.aclose()

    def resolve_once(model: str | ForeignModel) -> LLMClient:
        if not isinstance(model, str):
            # It is not kept: it holds nothing to close, and a function may give a new one each time.
            return PydanticAIModel(model)
        client: LLMClient = clients.get(model) or clients.setdefault(model, resolve(model))
        return client

    stack.push_async_callback(close)
    return resolve_once
