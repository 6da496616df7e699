"""`Client`: a `Runtime` whose methods block, for Django, Flask and scripts."""

from collections.abc import Awaitable, Callable, Iterable
from copy import copy
from functools import partial, wraps
from queue import SimpleQueue
from typing import Any, Concatenate, Literal, NoReturn, ParamSpec, Self, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from perdure.agents.registry import as_list, registered
from perdure.client.connection import Connection
from perdure.client.run import ClientRun, View, time_limit
from perdure.fabric.commands.bulk import Batch, BatchOptions
from perdure.fabric.commands.starting import AgentRef
from perdure.fabric.run import Run
from perdure.fabric.runtime import Runtime, ScheduleOptions
from perdure.infrastructure.serving_factory import Settings, address, connect, enqueue_under, load_settings
from perdure.kernel.agent.protocol import AgentProtocol, TypedAgent
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.core.errors import ConfigError, NotAllowed
from perdure.kernel.core.identity import DEFAULT_TENANT, Caller
from perdure.kernel.core.options import Duration, checked_name

P = ParamSpec("P")
In = TypeVar("In")
T = TypeVar("T", default=Any)


def _blocking(
    method: Callable[Concatenate[Runtime, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    """A method of `Runtime` as one of `Client`, with the same parameters and docstring."""

    @wraps(method)
    def blocking(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(lambda rt: method(rt, *args, **kwargs))

    return blocking


class Client:
    """Starts, finds and manages runs from blocking code. It has the methods of `Runtime`, with no `await`.

    It executes nothing, so a worker must be running. Make one for the whole program: threads may share it,
    and each forked process connects for itself, at its first call.

    Args:
        url: By default `PERDURE_URL`, then `perdure.toml`, then a SQLite file.
        agents: Lets the client check inputs, and restore outputs, where it is given only a name or an id.
        settings: Any of the `Settings`, such as `redis` or `pool_size`.
    """

    def __init__(
        self, url: str | None = None, *, agents: Iterable[AgentProtocol[Any]] = (), **settings: Any
    ) -> None:
        # A mistake is raised here, and not in the first request.
        agents = as_list(agents)
        self._agents = registered(agents, complete=False)
        self._settings = _pinned(load_settings(url=url, **settings))
        self._connection = Connection(partial(connect, agents=agents, worker=False, settings=self._settings))
        self._view: View = lambda rt: rt
        self._tenant = DEFAULT_TENANT
        self._is_for_network = False

    def close(self) -> None:
        """Close this process's connections, also for the clients and runs that this one has given."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, call: Callable[[Runtime], Awaitable[T]]) -> T:
        return self._connection.call(lambda rt: call(self._view(rt)))

    def _handle(self, call: Callable[[Runtime], Awaitable[Run[T]]]) -> ClientRun[T]:
        return ClientRun(self._connection, self._view, self._call(call))

    def _narrowed(self, narrow: View) -> Self:
        view = self._view
        narrower = copy(self)
        narrower._view = lambda rt: narrow(view(rt))
        return narrower

    def tenant(self, name: str) -> Self:
        """The same client, as one tenant sees it."""
        client = self._narrowed(lambda rt: rt.tenant(name))
        client._tenant = checked_name(name, "The tenant")
        return client

    def via(self, transport: str, *, caller: Caller | None = None, shared_threads: bool = False) -> Self:
        """The same client for callers from a network, such as "http".

        It has rate and queue limits, and refuses a caller the ids, threads and schedules of another.

        Args:
            caller: Who makes every call. Methods such as `get` and `history` then reach only what is theirs.
            shared_threads: Lets several callers write to one thread, and so read each other's messages.
        """
        client = self._narrowed(lambda rt: rt.via(transport, caller=caller, shared_threads=shared_threads))
        client._is_for_network = True
        return client

    @overload
    def start(self, agent: TypedAgent[T, In], input: In, **options: Unpack[StartOptions]) -> ClientRun[T]: ...
    @overload
    def start(self, agent: TypedAgent[T, None], **options: Unpack[StartOptions]) -> ClientRun[T]: ...
    @overload
    def start(self, agent: str, input: Any = None, **options: Unpack[StartOptions]) -> ClientRun[Any]: ...
    def start(self, agent: AgentRef, input: Any = None, **options: Unpack[StartOptions]) -> ClientRun[Any]:
        """Store a run, and give its handle without waiting for it. The same `id` again gives the same run.

        It takes the options of `Runtime.start`, such as `id`, `thread`, `caller` and `metadata`.
        """
        return self._handle(lambda rt: rt.start(agent, input, **options))

    @overload
    def run(
        self,
        agent: TypedAgent[T, In],
        input: In,
        *,
        timeout: Duration | None = None,
        **options: Unpack[StartOptions],
    ) -> T: ...
    @overload
    def run(
        self, agent: TypedAgent[T, None], *, timeout: Duration | None = None, **options: Unpack[StartOptions]
    ) -> T: ...
    @overload
    def run(
        self,
        agent: str,
        input: Any = None,
        *,
        timeout: Duration | None = None,
        **options: Unpack[StartOptions],
    ) -> Any: ...
    def run(
        self,
        agent: AgentRef,
        input: Any = None,
        *,
        timeout: Duration | None = None,
        **options: Unpack[StartOptions],
    ) -> Any:
        """`start`, then `result`. After `timeout` it raises `TimeoutError`, and the run goes on."""
        limit = time_limit(timeout)
        return self.start(agent, input, **options).result(timeout=limit)

    @overload
    def enqueue(
        self, connection: Any, agent: TypedAgent[Any, In], input: In, **options: Unpack[StartOptions]
    ) -> str: ...
    @overload
    def enqueue(
        self, connection: Any, agent: TypedAgent[Any, None], **options: Unpack[StartOptions]
    ) -> str: ...
    @overload
    def enqueue(
        self, connection: Any, agent: str, input: Any = None, **options: Unpack[StartOptions]
    ) -> str: ...
    def enqueue(
        self, connection: Any, agent: AgentRef, input: Any = None, **options: Unpack[StartOptions]
    ) -> str:
        """Start a run inside your own PostgreSQL transaction, and give its id. A rollback starts nothing.

        This is `perdure.enqueue`, with this client's tenant and settings.
        """
        self._connection.check_usable()
        if self._is_for_network:
            raise NotAllowed(
                "enqueue cannot apply the limits and access rules of via(). "
                "Call it on the client without via(), with caller= and an id that you choose."
            )
        if isinstance(agent, str):
            agent = self._agents.get(agent, agent)
        run_id: str = enqueue_under(self._settings, connection, self._tenant, agent, input, True, options)
        return run_id

    def get(self, id: str, *, output: TypeForm[T] = Any) -> ClientRun[T]:
        """A handle on the run with this id. Raises `RunNotFound`.

        Its result has the type `output`, or else its agent's type if this client has the agent.
        """
        return self._handle(lambda rt: rt.get(id, output=output))

    @overload
    def schedule(
        self,
        name: str,
        agent: TypedAgent[Any, In],
        input: In,
        *,
        cron: str,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    @overload
    def schedule(
        self, name: str, agent: TypedAgent[Any, None], *, cron: str, **options: Unpack[ScheduleOptions]
    ) -> None: ...
    @overload
    def schedule(
        self, name: str, agent: str, input: Any = None, *, cron: str, **options: Unpack[ScheduleOptions]
    ) -> None: ...
    def schedule(
        self, name: str, agent: AgentRef, input: Any = None, *, cron: str, **options: Unpack[ScheduleOptions]
    ) -> None:
        """Start a run at each time that `cron` names. The same name again replaces the schedule.

        Missed times give one run, or with `catch_up` one each.
        """
        self._call(lambda rt: rt.schedule(name, agent, input, cron=cron, **options))

    def resolve(
        self,
        id: str | Iterable[str],
        outcome: Literal["done", "retry", "failed"],
        *,
        result: Any = None,
        reason: str = "",
        by: Caller | None = None,
    ) -> None:
        """Settle a doubt, or many: it happened, with this `result`; it is to run again; or it failed.

        With many ids, all that can be settled are, and then the first error is raised.
        """
        ids = id if isinstance(id, str) else list(id)  # a lazy query must run on the caller's thread
        self._call(lambda rt: rt.resolve(ids, outcome, result=result, reason=reason, by=by))

    def resume_all(self, **options: Unpack[BatchOptions]) -> Batch:
        """Resume the failed and blocked runs that pass the filters of `runs`, at most `rate` a second.

        `dry_run` changes nothing. `progress` is called with the number of runs done, and the total.
        """
        return self._batch(lambda rt, given: rt.resume_all(**given), options)

    def cancel_all(self, reason: str = "", *, force: bool = False, **options: Unpack[BatchOptions]) -> Batch:
        """Cancel the unfinished runs that pass the filters of `runs`. It has the options of `resume_all`."""
        return self._batch(lambda rt, given: rt.cancel_all(reason, force=force, **given), options)

    def _batch(
        self, apply: Callable[[Runtime, BatchOptions], Awaitable[Batch]], options: BatchOptions
    ) -> Batch:
        """`progress` is called on the caller's thread, where it may block, or use an ORM or this client."""
        progress = options.get("progress")
        if not callable(progress):
            return self._call(lambda rt: apply(rt, options))
        reports: SimpleQueue[tuple[int, int] | None] = SimpleQueue()
        options["progress"] = lambda done, total: reports.put((done, total))
        batch = self._connection.submit(lambda rt: apply(self._view(rt), options))
        batch.add_done_callback(lambda _: reports.put(None))
        try:
            while report := reports.get():
                progress(*report)
            return batch.result()
        finally:
            batch.cancel()

    def serve(self) -> NoReturn:
        """A client has no worker, so this raises `ConfigError`."""
        raise ConfigError("A Client executes nothing. Start a worker with: perdure worker app.py")

    tenants = _blocking(Runtime.tenants)
    runs = _blocking(Runtime.runs)
    requests = _blocking(Runtime.requests)
    briefing = _blocking(Runtime.briefing)
    approve = _blocking(Runtime.approve)
    deny = _blocking(Runtime.deny)
    answer = _blocking(Runtime.answer)
    history = _blocking(Runtime.history)
    tasks = _blocking(Runtime.tasks)
    fork = _blocking(Runtime.fork)
    follow = _blocking(Runtime.follow)
    unfollow = _blocking(Runtime.unfollow)
    publish = _blocking(Runtime.publish)
    dead_letters = _blocking(Runtime.dead_letters)
    schedules = _blocking(Runtime.schedules)
    unschedule = _blocking(Runtime.unschedule)
    pause = _blocking(Runtime.pause)
    unpause = _blocking(Runtime.unpause)
    pauses = _blocking(Runtime.pauses)
    delete = _blocking(Runtime.delete)
    prune = _blocking(Runtime.prune)
    forget = _blocking(Runtime.forget)
    verify = _blocking(Runtime.verify)
    stats = _blocking(Runtime.stats)
    policies = _blocking(Runtime.policies)
    retire_policy = _blocking(Runtime.retire_policy)
    health = _blocking(Runtime.health)


def _pinned(settings: Settings) -> Settings:
    """The settings with a SQLite file's full path, as a server may change folder before the first call."""
    kind, path = address(settings.url)
    return settings.model_copy(update={"url": f"sqlite:///{path}"}) if kind == "sqlite" else settings
