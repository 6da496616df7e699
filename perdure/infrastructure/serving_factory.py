"""The one place that turns settings into a wired `Runtime`."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, TypeVar, Unpack, overload

from perdure.agents import extensions
from perdure.agents.redaction import Redactor
from perdure.agents.registry import as_list, check_tools, registered
from perdure.agents.router import Model, is_model, names_in
from perdure.agents.slots import SlotPool
from perdure.agents.threads import TOOL_THREADS
from perdure.fabric import held_open, telling
from perdure.fabric.commands.enqueue import Enqueued
from perdure.fabric.commands.planner import ThreadPlanner
from perdure.fabric.commands.settle import Request
from perdure.fabric.commands.starting import AgentRef
from perdure.fabric.evaluation import evaluator
from perdure.fabric.evaluation.report import Report
from perdure.fabric.held_open import Opening, opens_runtime
from perdure.fabric.interactive import check_may_block
from perdure.fabric.limits.quotas import Quotas
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.run import RunState
from perdure.fabric.runtime import Runtime
from perdure.fabric.services import Services
from perdure.fabric.storage.artifacts import SHELF as ARTIFACTS
from perdure.fabric.storage.artifacts import Artifacts
from perdure.fabric.storage.hash_chain import HashChain
from perdure.fabric.storage.store import Store
from perdure.fabric.workers import interrupts
from perdure.fabric.workers.worker import Worker, WorkerOptions
from perdure.infrastructure import backends, telemetry
from perdure.infrastructure.backends import address, copy_database, pending_sql, second_database_note
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.config import env_file
from perdure.infrastructure.config.errors import KeyPath, merged, nearest
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.config.toml_file import PROFILE, ConfigFile
from perdure.infrastructure.extras import EXTRAS, installed, need
from perdure.infrastructure.providers.embedders import NamedEmbedders
from perdure.infrastructure.providers.pydantic_ai import PydanticAIModel
from perdure.infrastructure.providers.resolve import resolve
from perdure.infrastructure.sandbox.bubblewrap import Bubblewrap
from perdure.infrastructure.sandbox.process import Unconfined
from perdure.infrastructure.wiring import encryption
from perdure.infrastructure.wiring.clock import SystemClock
from perdure.infrastructure.wiring.encryption import inspected
from perdure.infrastructure.wiring.host import LazyHost
from perdure.kernel.agent.extensions import Augment, Middleware
from perdure.kernel.agent.planning import Planner
from perdure.kernel.agent.protocol import AgentProtocol, TypedAgent
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.core.errors import ConfigError, RunPaused
from perdure.kernel.core.options import Duration, seconds, whole
from perdure.kernel.llm.client import ForeignModel, LLMClient
from perdure.kernel.llm.embedding import Embedders
from perdure.kernel.runtime.backend import Backend, Clock
from perdure.kernel.runtime.register import Register
from perdure.kernel.runtime.telemetry import Monitoring
from perdure.kernel.storage.blobs import BlobStore
from perdure.kernel.tools.policy import Policy
from perdure.kernel.tools.sandbox import NoSandbox, RuntimeFiles, Sandbox

__all__ = [
    "EXTRAS",
    "PROFILE",
    "App",
    "Bubblewrap",
    "ConfigFile",
    "KeyPath",
    "Settings",
    "address",
    "connect",
    "copy_database",
    "enqueue",
    "enqueue_under",
    "evaluate",
    "inspected",
    "installed",
    "load",
    "load_settings",
    "merged",
    "nearest",
    "need",
    "open_backend",
    "open_store",
    "pending_sql",
    "plain",
    "rekey_database",
    "resolve",
    "run",
    "second_database_note",
]

In = TypeVar("In")
T = TypeVar("T")

plain = JsonCodec(0).plain
"""Any stored value as strict JSON data, with secrets masked."""


def load(**arguments: Any) -> Settings:
    """The settings of the command line, which owns its process and so exports `.env` first."""
    env_file.Environment().export()
    return load_settings(**arguments)


def open_backend(url: str | None = None, **settings: Any) -> AbstractAsyncContextManager[Backend]:
    return backends.opened(load_settings(settings, url=url))


async def rekey_database(settings: Settings, age: tuple[str, str] | None = None) -> Mapping[str, Any]:
    """Seal all that is stored with the first key, and return each store's sealed and damaged rows.

    `age` is the URL and graph of an `AGEGraphStore`.
    """
    return await encryption.rekey(settings, ARTIFACTS, age)


@asynccontextmanager
async def open_store(
    backend: Backend, settings: Settings, clock: Clock | None = None, observing: Monitoring | None = None
) -> AsyncIterator[Store]:
    codec = JsonCodec(settings.max_value_bytes)
    store = Store(backend, codec, clock or SystemClock(), settings.poll, _chain(settings), observing)
    try:
        yield store
    finally:
        await store.close()


@opens_runtime
async def connect(
    url: str | Backend | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    worker: bool | Literal["own"] = True,
    redis: str | None = None,
    deps: Any = None,
    concurrency: int | None = None,
    lease: Duration | None = None,
    clock: Clock | None = None,
    on_request: Callable[[Request], Any] | None = None,
    on_trouble: Callable[[RunState], Any] | None = None,
    redact: Callable[[str], str] | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    policy: Policy | Iterable[Policy] = (),
    middleware: Iterable[Middleware] = (),
    augments: Iterable[Augment] = (),
) -> AsyncIterator[Runtime]:
    """Open a database, and work on its runs in the background until the `async with` block is left.

    In a notebook, write `rt = await perdure.connect(...)`, and later `await rt.aclose()`.

    Args:
        url: A URL, or an open `Backend`. By default `PERDURE_URL`, then `perdure.toml`, then a SQLite file.
        agents: The agents whose runs this process executes.
        worker: With False, this is a client that executes nothing. With "own", it executes only the
            threads of the runs that it starts or gets, as a script should.
        redis: A Redis URL, for faster replay, wake-ups and live text between processes.
        deps: What tools get as `ctx.deps`: a value, or a function of the `RunMeta`. It is never stored.
        concurrency: The runs executed at once. 100 unless a setting says otherwise.
        lease: How long this worker keeps its runs if it goes silent. 8 s unless a setting says otherwise.
        on_request: Told of each new request, at least once.
        on_trouble: Told of each root that fails and each run that blocks, at least once, on a worker.
        redact: Removes more from the text of errors than the secrets that Perdure removes itself.
        policy: Policies for every agent on this worker. `middleware` applies to all of them too.
        augments: Started with the worker. Their policies and middleware apply to every agent.
    """
    if isinstance(url, App) or isinstance(agents, App):
        raise ConfigError("An App has its own connect, which applies its policies. Use app.connect(url).")
    _check_on_trouble(on_trouble)
    backend = backends.given(url)
    if backend and redis:
        raise ConfigError("redis= goes with a URL. Wrap your backend in a RedisBackend instead.")
    chosen = load_settings(
        settings,
        has_database=backend is not None,
        url=None if backend else url,
        redis=redis,
        concurrency=concurrency,
        lease=lease,
    )
    tool_connections = getattr(backend, "pool_size", chosen.pool_size)  # a given backend has its own pool
    named = as_list(agents)
    registry = registered(named, complete=bool(worker))
    # A bad key is reported before a database is made.
    _chain(chosen)
    encryption.secrets_of(chosen)
    async with AsyncExitStack() as stack:
        variables = [*env_file.Environment().variables(), *chosen.variables()]
        redactor = stack.enter_context(Redactor(variables, redact).in_use())
        resolve_model = _model_resolver(stack)
        named_models = [model for agent in registry.values() for model in agent.profile.models]
        for model in named_models if worker else ():
            resolve_model(model)
        observing = await stack.enter_async_context(telemetry.opened(chosen.trace_content))
        backend = backend or await stack.enter_async_context(backends.opened(chosen))
        database = getattr(backend, "identity", backend)
        if worker:  # before any augment starts, as the older runtime may have the same ones to stop
            await held_open.close_replaced(database, registry, is_script=worker == "own")
        files = _runtime_files(backend, chosen)
        backend, folder = await encryption.encrypted(backend, chosen)
        store = await stack.enter_async_context(open_store(backend, chosen, clock, observing))
        embedders = NamedEmbedders()
        stack.push_async_callback(embedders.aclose)
        artifacts = Artifacts(store, folder) if folder else None
        host = LazyHost(
            backend,
            {
                Sandbox: Bubblewrap,
                NoSandbox: Unconfined,
                RuntimeFiles: lambda: files,
                Embedders: lambda: embedders,
                Clock: lambda: store.clock,
                Register: lambda: store.register,
                BlobStore: lambda: artifacts or store.backend.blobs,
                Planner: lambda: ThreadPlanner.open(services),  # on first use, when `services` exists
            },
        )
        services = Services(
            host=host,
            store=store,
            quotas=Quotas(store, chosen.limits, named_models),
            agents=registry,
            named_agents={agent.name for agent in named},
            resolve_model=resolve_model,
            max_depth=chosen.max_depth,
            extensions=extensions.collect("The runtime", policy, middleware, augments),
            tool_threads=SlotPool(chosen.tool_threads or max(TOOL_THREADS, chosen.concurrency)),
            tool_connections=SlotPool(tool_connections),
            artifacts=artifacts,
            database=database,
            deps=deps,
            on_request=on_request,
            redactor=redactor,
        )
        if worker:
            await stack.enter_async_context(extensions.running(services.augments, host, services.error_text))
            check_tools(registry.values(), services.extensions.policies)
        working = _working(services, chosen, worker == "own", on_trouble)
        yield Runtime(services, await stack.enter_async_context(working) if worker else None)


@dataclass(kw_only=True, eq=False, repr=False)
class App:
    """One definition of an application, for your own processes and for the command line.

    The fields are the arguments of `connect` that are code.
    """

    agents: Iterable[AgentProtocol[Any]] = ()
    deps: Any = None
    policy: Policy | Iterable[Policy] = ()
    middleware: Iterable[Middleware] = ()
    augments: Iterable[Augment] = ()
    on_request: Callable[[Request], Any] | None = None
    on_trouble: Callable[[RunState], Any] | None = None
    redact: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        # As lists, since a generator would give its policies to the first connection only.
        what = "The App"
        alone = isinstance(self.agents, AgentProtocol)
        self.agents = extensions.listed([self.agents] if alone else self.agents, what, "agents")
        self.policy = (
            [self.policy] if callable(self.policy) else extensions.listed(self.policy, what, "policy")
        )
        self.middleware = extensions.listed(self.middleware, what, "middleware")
        self.augments = extensions.listed(self.augments, what, "augments")
        # A mistake is raised on the line that defines the App.
        _check_on_trouble(self.on_trouble)
        registered(self.agents, complete=False)
        extensions.collect(what, self.policy, self.middleware, self.augments)

    def connect(
        self,
        url: str | Backend | None = None,
        *,
        worker: bool | Literal["own"] = True,
        redis: str | None = None,
        clock: Clock | None = None,
        settings: Settings | Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Opening[Runtime]:
        """`perdure.connect` with this App's code. Any other keyword is a setting, such as `concurrency`."""
        code = {each.name: getattr(self, each.name) for each in fields(App)}
        if misplaced := sorted(code.keys() & more.keys()):
            raise ConfigError(
                f"Give {misplaced[0]}= to perdure.App(...), so that every process has the same."
            )
        given = settings.model_dump(exclude_unset=True) if isinstance(settings, Settings) else settings or {}
        chosen = {**given, **{name: value for name, value in more.items() if value is not None}}
        return connect(url, worker=worker, redis=redis, clock=clock, settings=chosen, **code)


async def evaluate(
    agent: AgentProtocol[Any] | App,
    recordings: evaluator.Recordings,
    check: evaluator.Check | None = None,
    *,
    app: App | None = None,
    model: Model | None = None,
    timeout: Duration = 300,
    concurrency: int = 4,
) -> Report:
    """Run today's code on recorded cases. Tools are answered from the recordings, and none is called.

    Args:
        agent: Runs every case. Given an `App`, each case goes to the agent that it was recorded with.
        recordings: `Recording`s, files, or folders of files.
        check: Judges each `Case`, by raising or by returning False. Without it, no case may differ.
        app: Gives the agents that a workflow calls, the policies, middleware and augments, and `redact`.
        model: Takes the place of every agent's own.
        timeout: The longest that one case may take.
        concurrency: The cases that run at once.
    """
    if not (check is None or callable(check)) or not (model is None or is_model(model)):
        raise ConfigError('check= takes a function of a case, and model= takes "provider:name" or a client.')
    code = app or (agent if isinstance(agent, App) else App())
    registry = registered([*([] if isinstance(agent, App) else [agent]), *code.agents], complete=True)
    cases = [
        (each, each.agent if isinstance(agent, App) else agent.name) for each in evaluator.loaded(recordings)
    ]
    if stray := next((each for each, name in cases if name not in registry), None):
        raise ConfigError(
            f"The recording {stray.name} is of the agent {stray.agent}, and this code has only: "
            f"{', '.join(registry) or 'none'}. Name the agent that is to run it."
        )
    given = load_settings(has_database=True)
    # Only these settings apply. The others lead outside, as a folder of artifacts or a webhook does.
    kept = given.model_dump(include={"max_depth", "max_value_bytes"})
    chosen = Settings.model_validate({"url": "memory://", "drain": 0, **kept})
    redactor = Redactor([*env_file.Environment().variables(), *given.variables()], code.redact)
    shared = extensions.collect("The App", code.policy, code.middleware, code.augments)
    async with AsyncExitStack() as stack:
        stack.enter_context(redactor.in_use())
        resolve_model = _model_resolver(stack)
        runners = [registry[name] for name in dict.fromkeys(name for _, name in cases)]
        for name in names_in(model) if model else [name for each in runners for name in each.profile.models]:
            resolve_model(name)

        @asynccontextmanager
        async def open_runtime(answers: RecordedAnswers, clock: Clock) -> AsyncIterator[Runtime]:
            async with backends.opened(chosen) as backend, open_store(backend, chosen, clock) as store:
                services = Services(
                    host=LazyHost(backend, {Clock: lambda: clock, BlobStore: lambda: backend.blobs}),
                    store=store,
                    quotas=Quotas(store, chosen.limits, []),
                    agents=registry,
                    named_agents=registry,
                    resolve_model=resolve_model,
                    max_depth=chosen.max_depth,
                    extensions=shared,
                    tool_threads=SlotPool(1),
                    tool_connections=SlotPool(1),
                    recorded=answers,
                    redactor=redactor,
                )
                async with _working(services, chosen, own_only=False, on_trouble=None) as worker:
                    yield Runtime(services, worker)

        evaluation = evaluator.Evaluator(
            cases=cases,
            check=check,
            model=model,
            timeout=seconds(timeout, "timeout"),
            concurrency=whole(concurrency, "concurrency", 1, 100),
            codec=JsonCodec(chosen.max_value_bytes),
            redactor=redactor,
            open_runtime=open_runtime,
        )
        # An MCP server must list its tools, so augments are started, once for all the cases.
        augments = extensions.augments_of(shared, registry.values())
        with evaluator.evaluating():
            await stack.enter_async_context(extensions.running(augments, None, redactor.redact))
        return await evaluation.run()


def _check_on_trouble(on_trouble: object) -> None:
    """Or the mistake would show only when somebody was to be told."""
    if not (on_trouble is None or callable(on_trouble)):
        raise ConfigError("on_trouble= is no function. Give one that takes a RunState.")


def _runtime_files(backend: Backend, settings: Settings) -> RuntimeFiles:
    """The paths that tools must not reach: the database's, if it is a file, and the folder of artifacts."""
    database: RuntimeFiles = getattr(backend, "files", RuntimeFiles())
    artifacts = [os.path.realpath(settings.artifacts.expanduser())] if settings.artifacts else []
    return replace(database, folders=[*database.folders, *artifacts])


def _chain(settings: Settings) -> HashChain:
    return HashChain(None if settings.audit_key is None else settings.audit_key.get_secret_value())


@asynccontextmanager
async def _working(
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


def _model_resolver(stack: AsyncExitStack) -> Callable[[str | ForeignModel], LLMClient]:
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


@overload
def run(
    agent: TypedAgent[T, In],
    input: In,
    url: str | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    deps: Any = None,
    **options: Unpack[StartOptions],
) -> T: ...
@overload
def run(
    agent: TypedAgent[T, None],
    input: None = None,
    url: str | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    deps: Any = None,
    **options: Unpack[StartOptions],
) -> T: ...
def run(
    agent: AgentProtocol[T],
    input: Any = None,
    url: str | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    deps: Any = None,
    **options: Unpack[StartOptions],
) -> T:
    """Run an agent to its end, from a script or a notebook. Raises `RunPaused` if a person is needed.

    `agents` are those that a workflow calls. Ctrl-C cancels the run, and then raises `KeyboardInterrupt`.
    """

    async def cancel_afresh(run_id: str) -> None:
        if address(load_settings(url=url).url).kind != "memory":
            async with connect(url, worker=False) as rt:
                await (await rt.get(run_id)).cancel(interrupts.REASON)

    script = interrupts.InterruptibleScript(cancel_afresh)

    async def main() -> T:
        async with connect(url, agents=[agent, *agents], worker="own", deps=deps) as rt:
            started, state = await script.follow(
                rt.start(agent, input, **options), lambda started: started.wait(ahead=True)
            )
            if not state.paused:
                return await started.result()
        behind = "" if state.id == started.id else f"Run {started.id} is queued behind run {state.id}. "
        needs = "; ".join(f"{each.kind} ({each.command})" for each in state.requests) or state.reason
        again = f"Then run it again with id={started.id!r}, or start a worker."
        if address(load_settings(url=url).url).kind == "memory":
            again = "It was in memory://, so it is lost now. A sqlite:// URL would have kept it."
        news = "needs a person" if state.requests else "is held up"
        raise RunPaused(f"{behind}Run {state.id} {news}: {needs}. {again}", state.id, state.requests)

    check_may_block("perdure.run")
    return script.execute(main())


@overload
def enqueue(
    connection: Any,
    agent: TypedAgent[Any, In],
    input: In,
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any: ...
@overload
def enqueue(
    connection: Any,
    agent: TypedAgent[Any, None],
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any: ...
@overload
def enqueue(
    connection: Any,
    agent: str,
    input: Any = None,
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any: ...
def enqueue(
    connection: Any,
    agent: AgentRef,
    input: Any = None,
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any:
    """Start a run inside your own PostgreSQL transaction, so that a rollback starts nothing.

    Returns the run's id. Await it if the connection is async.

    Args:
        connection: A connection of psycopg, asyncpg or Django, or a Session or Connection of SQLAlchemy.
        require_transaction: With False, a connection in no transaction starts the run at once.
    """
    chosen = load_settings(has_database=True)
    return enqueue_under(chosen, connection, tenant, agent, input, require_transaction, options)


def enqueue_under(
    chosen: Settings,
    connection: Any,
    tenant: str,
    agent: AgentRef,
    input: Any,
    require_transaction: bool,
    options: StartOptions,
) -> Any:
    """`enqueue`, with the keys and limits of these settings."""
    from perdure.infrastructure.postgres import enqueue as driver

    codec = JsonCodec(chosen.max_value_bytes)
    new = Enqueued(
        codec, _chain(chosen), SystemClock().now(), tenant, agent, input, telemetry.current(), **options
    )
    if secrets := encryption.secrets_of(chosen):
        from perdure.infrastructure.encryption.enqueue import sealed_start

        exchange = sealed_start(secrets, codec, new.commit, new.blob)
    else:
        exchange = driver.plain_start(new.commit, new.blob)
    written = driver.write(connection, exchange, require_transaction)
    if not inspect.isawaitable(written):
        return new.run_id(written)

    async def run_id() -> str:
        return new.run_id(await written)

    return run_id()
