"""`connect`, which wires a `Runtime`, and `App`, which holds its arguments that are code."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from perdure.agents import extensions
from perdure.agents.redaction import Redactor
from perdure.agents.registry import as_list, check_tools, registered
from perdure.agents.slots import SlotPool
from perdure.agents.threads import TOOL_THREADS
from perdure.fabric import held_open
from perdure.fabric.commands.planner import ThreadPlanner
from perdure.fabric.commands.settle import Request
from perdure.fabric.held_open import Opening, opens_runtime
from perdure.fabric.limits.quotas import Quotas
from perdure.fabric.run import RunState
from perdure.fabric.runtime import Runtime
from perdure.fabric.services import Services
from perdure.fabric.storage.artifacts import Artifacts
from perdure.infrastructure import backends, telemetry
from perdure.infrastructure.config import env_file
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.providers.embedders import NamedEmbedders
from perdure.infrastructure.sandbox.bubblewrap import Bubblewrap
from perdure.infrastructure.sandbox.process import Unconfined
from perdure.infrastructure.serving_factory.parts import hash_chain, model_resolver, open_store, working
from perdure.infrastructure.wiring import encryption
from perdure.infrastructure.wiring.host import LazyHost
from perdure.kernel.agent.extensions import Augment, Middleware
from perdure.kernel.agent.planning import Planner
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import Duration
from perdure.kernel.llm.embedding import Embedders
from perdure.kernel.runtime.backend import Backend, Clock
from perdure.kernel.runtime.register import Register
from perdure.kernel.storage.blobs import BlobStore
from perdure.kernel.tools.policy import Policy
from perdure.kernel.tools.sandbox import NoSandbox, RuntimeFiles, Sandbox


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
    hash_chain(chosen)
    encryption.secrets_of(chosen)
    async with AsyncExitStack() as stack:
        variables = [*env_file.Environment().variables(), *chosen.variables()]
        redactor = stack.enter_context(Redactor(variables, redact).in_use())
        resolve_model = model_resolver(stack)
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
        at_work = working(services, chosen, worker == "own", on_trouble)
        yield Runtime(services, await stack.enter_async_context(at_work) if worker else None)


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


def _check_on_trouble(on_trouble: object) -> None:
    """Or the mistake would show only when somebody was to be told."""
    if not (on_trouble is None or callable(on_trouble)):
        raise ConfigError("on_trouble= is no function. Give one that takes a RunState.")


def _runtime_files(backend: Backend, settings: Settings) -> RuntimeFiles:
    """The paths that tools must not reach: the database's, if it is a file, and the folder of artifacts."""
    database: RuntimeFiles = getattr(backend, "files", RuntimeFiles())
    artifacts = [os.path.realpath(settings.artifacts.expanduser())] if settings.artifacts else []
    return replace(database, folders=[*database.folders, *artifacts])
