"""`Runtime`: everything that an application can ask for, on behalf of one tenant."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from perdure.agents import extensions
from perdure.agents.registry import check_is_registered
from perdure.fabric import held_open
from perdure.fabric.commands import (
    bulk,
    control,
    erasing,
    finding,
    forgetting,
    forking,
    ownership,
    pausing,
    schedules,
    settle,
    starting,
    topics,
)
from perdure.fabric.commands.access import Access
from perdure.fabric.commands.admission import Admission
from perdure.fabric.commands.bulk import Batch, BatchOptions
from perdure.fabric.commands.filters import RunFilters, checked
from perdure.fabric.commands.ownership import Privacy
from perdure.fabric.commands.schedules import Overlap, Schedule
from perdure.fabric.commands.settle import Request
from perdure.fabric.commands.starting import AgentRef, Start, agent_name
from perdure.fabric.log import history
from perdure.fabric.log.recording import recording
from perdure.fabric.policy_record import required_policies
from perdure.fabric.run import MAX_LISTED, Run, RunState, UnreadMessage, state_of
from perdure.fabric.services import Services
from perdure.fabric.storage.pauses import EVERY_AGENT, Pause, Record, Target
from perdure.fabric.storage.register import EVERY_TENANT
from perdure.fabric.storage.store import Data, new_id
from perdure.fabric.views import audit, briefing, dead_letters, stats
from perdure.fabric.views.briefing import Briefing
from perdure.fabric.views.stats import Stats
from perdure.fabric.workers.shutdown import until_told_to_stop
from perdure.fabric.workers.worker import Worker
from perdure.kernel.agent.extensions import Health
from perdure.kernel.agent.protocol import AgentProtocol, TypedAgent
from perdure.kernel.agent.starting import Busy, StartOptions
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.core.errors import ConfigError, InvalidInput, NotAllowed, RunNotFound
from perdure.kernel.core.identity import DEFAULT_TENANT, AgentId, Caller, TopicId
from perdure.kernel.core.options import Duration, checked_name, choice, seconds, whole
from perdure.kernel.runtime.records import RequestKind, RequestRecord, Status
from perdure.kernel.storage.tasks import Task, TaskStore

In = TypeVar("In")
T = TypeVar("T", default=Any)


class ScheduleOptions(StartOptions, total=False):
    tz: str
    overlap: Overlap | str
    catch_up: bool


class Runtime:
    """Starts, finds and manages the runs of one tenant. Get one from `perdure.connect`."""

    def __init__(
        self,
        services: Services,
        worker: Worker | None,
        tenant: str | None = None,
        access: Access | None = None,
    ) -> None:
        self._services = services
        self._store = services.store
        self._worker = worker
        self._tenant = tenant or DEFAULT_TENANT
        self._sees_all_tenants = tenant is None
        """True of the runtime that `connect` gives, and of none that `tenant` or `via` makes from it."""
        self._access = access or Access()
        self._admission = Admission(services.quotas, self._tenant, self._access)

    def tenant(self, name: str) -> "Runtime":
        """The same runtime, as one tenant sees it. It shares this one's connections and worker."""
        return Runtime(self._services, self._worker, checked_name(name, "The tenant"), self._access)

    async def tenants(self) -> list[str]:
        """The names of the tenants that have a run, in order.

        Raises `NotAllowed` on a runtime that `tenant` or `via` gave.
        """
        if not self._sees_all_tenants:
            raise NotAllowed(
                "A tenant may not learn of the others. List them on the runtime that connect gave, "
                "without tenant() or via()."
            )
        return [name async for name in self._store.tenants()]

    def via(self, transport: str, *, caller: Caller | None = None, shared_threads: bool = False) -> "Runtime":
        """The same runtime for callers from a network, such as "http".

        It has rate and queue limits, and refuses a caller the ids, threads and schedules of another.

        Args:
            caller: Who makes every call. Methods that take no caller, such as `get` and `history`, then
                reach only what is theirs too.
            shared_threads: Lets several callers write to one thread, and so read each other's messages.
        """
        if not isinstance(caller, Caller | None):
            raise InvalidInput(f"caller= is a {type(caller).__name__}. Give a Caller.")
        access = Access(
            checked_name(transport, "The transport"),
            self._access.identify(caller, "caller") if self._access.caller else caller,
            Privacy.SHARED if shared_threads else Privacy.PRIVATE,
        )
        return Runtime(self._services, self._worker, self._tenant, access)

    @overload
    async def start(self, agent: TypedAgent[T, In], input: In, **options: Unpack[StartOptions]) -> Run[T]: ...
    @overload
    async def start(self, agent: TypedAgent[T, None], **options: Unpack[StartOptions]) -> Run[T]: ...
    @overload
    async def start(self, agent: str, input: Any = None, **options: Unpack[StartOptions]) -> Run[Any]: ...
    async def start(self, agent: AgentRef, input: Any = None, **options: Unpack[StartOptions]) -> Run[Any]:
        """Store a run, and give its handle without waiting for it. The same `id` again gives the same run.

        Args:
            agent: An agent, a workflow, or the name of one.
            input: One value, which must fit the agent's input type.
            options: The keywords of `StartOptions`: `id`, `thread`, `caller`, `metadata`, `busy`, `priority`,
                `delay`, `budget` and `supervision`.

        Raises:
            InvalidInput: The input or an option is wrong.
            ConfigError: This runtime has a worker, and lacks the agent.
            Conflict: The `id` was used for another input.
            ThreadBusy: With `busy="reject"`, the thread has an unfinished run.
            NotAllowed: The caller may not start it.
            Refused: A limit kept it out.
        """
        if self._worker and self._worker.is_for_script:
            await self._check_executable(agent, options.get("id"))
        run, _ = await self._start(agent, input, options)
        return run

    async def _check_executable(self, agent: AgentRef, id: str | None) -> None:
        """Refuse to wait for a run whose recorded policies no live worker has, unless it has ended."""
        name = agent_name(agent)
        check = self._services.policy_check
        if not check.missing.for_run(name):
            return
        if id is not None:
            with suppress(RunNotFound):
                if (await self._store.run(self._tenant, id)).status.ended:
                    return
        await check.check_executable(name)

    async def _start(self, agent: AgentRef, input: Any, options: StartOptions) -> tuple[Run[Any], bool]:
        """The run's handle, and whether this call has made the run."""
        asked, known = self._checked(agent, input, options)
        asked = asked.admitted(known, self._store.codec)
        asked = asked.beneath(self._store.telemetry.current() if self._store.telemetry else "")
        started = await self._admission.start(asked)
        if asked.busy is Busy.INTERRUPT:
            await control.cancel_ahead(self._services, self._tenant, started.id, asked.data["caller"])
        self._claim_thread(started.thread)
        output = known.profile.output if known else Any
        return Run(self._services, self._admission, started.id, output), started.new

    def _checked(
        self, agent: AgentRef, input: Any, options: StartOptions
    ) -> tuple[Start, AgentProtocol[Any] | None]:
        name, known = self._agent(agent)
        options = {**options, "caller": self._access.identify(options.get("caller"), "caller")}
        asked = starting.checked_start(name, input, self._store.clock.now(), **options)
        if known:
            starting.check_trust(known, asked.data["caller"])
            starting.check_steerable(known, asked.busy)
        return self._access.marked(asked), known

    def _claim_thread(self, thread: str) -> None:
        if self._worker:
            self._worker.claim_thread(self._tenant, thread)

    @overload
    async def run(self, agent: TypedAgent[T, In], input: In, **options: Unpack[StartOptions]) -> T: ...
    @overload
    async def run(self, agent: TypedAgent[T, None], **options: Unpack[StartOptions]) -> T: ...
    @overload
    async def run(self, agent: str, input: Any = None, **options: Unpack[StartOptions]) -> Any: ...
    async def run(self, agent: AgentRef, input: Any = None, **options: Unpack[StartOptions]) -> Any:
        """Start a run, wait for it to end, and give its output. It takes and raises what `start` does.

        It waits through approvals and questions too. Raises `RunFailed` or `RunCancelled`.
        """
        await self._check_executable(agent, options.get("id"))
        run, new = await self._start(agent, input, options)
        return await run._result(just_started=new)

    def _agent(self, agent: AgentRef) -> tuple[str, AgentProtocol[Any] | None]:
        """The agent's name, and the agent itself if it is at hand."""
        name = agent_name(agent)
        agents = self._services.agents
        if self._worker and name not in agents:
            raise ConfigError(
                f"This runtime has no agent {name}, only: {', '.join(agents) or 'none'}. Add it to "
                "connect(agents=...), or connect with worker=False to leave the run to another worker."
            )
        check_is_registered(agent, agents.get(name))
        return name, agents.get(name) if isinstance(agent, str) else agent

    async def get(self, id: str, *, output: TypeForm[T] = Any) -> Run[T]:
        """A handle on the run with this id. Raises `RunNotFound`.

        Its result has the type `output`, or else its agent's type if this runtime has the agent.
        """
        run = await self._store.run(self._tenant, id)
        await self._access.check_run(self._store, run)
        agent = self._services.agents.get(run.agent)
        self._claim_thread(run.thread)
        if agent and output is Any:
            return Run(self._services, self._admission, id, agent.profile.output)
        return Run(self._services, self._admission, id, output, by_agent=False)

    async def runs(
        self,
        *,
        status: Status | str | None = None,
        agent: AgentRef | None = None,
        thread: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        caller: Caller | str | None = None,
        code: str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        parent: str | None = None,
        roots: bool = False,
        limit: int = 100,
        after: str | None = None,
    ) -> list[RunState]:
        """The runs that pass every filter, newest first. For the next page, give the last id as `after`.

        `since` and `until` bound the time at which a run was started. A duration counts back from now.
        """
        if agent is None or thread is None:
            self._access.require_owner("list runs without agent= and thread=")
        elif self._access.user:
            await self._address(agent, thread)
        given = RunFilters(status=status, agent=agent, thread=thread, metadata=metadata, caller=caller)
        given |= RunFilters(code=code, since=since, until=until, parent=parent, roots=roots)
        wanted = checked(self._store, given)
        limit = whole(limit, "limit", 1, MAX_LISTED)
        runs = await finding.find(self._store, self._tenant, wanted, _names(after=after).get("after"), limit)
        return [await state_of(self._services, run) for run in runs]

    async def resume_all(self, **options: Unpack[BatchOptions]) -> Batch:
        """Resume the failed and blocked runs that pass the filters of `runs`, at most `rate` a second.

        `dry_run` changes nothing. `progress` is called with the number of runs done, and the total.
        """
        self._access.require_owner("resume runs by a filter")

        async def resume(id: str) -> None:
            await (await self.get(id)).resume()

        return await bulk.apply(self._store, self._tenant, bulk.RESUME, resume, options)

    async def cancel_all(
        self, reason: str = "", *, force: bool = False, **options: Unpack[BatchOptions]
    ) -> Batch:
        """Cancel the unfinished runs that pass the filters of `runs`. It has the options of `resume_all`."""
        self._access.require_owner("cancel runs by a filter")

        async def cancel(id: str) -> None:
            await (await self.get(id)).cancel(reason, force=force)

        return await bulk.apply(self._store, self._tenant, bulk.CANCEL, cancel, options)

    async def requests(
        self,
        *,
        kind: RequestKind | str | None = None,
        to: str | Caller | None = None,
        run_id: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> list[Request]:
        """The open requests, oldest first. For the next page, give the last id as `after`.

        A `Caller` as `to` gives those that are addressed to its id or to one of its roles.
        """
        if user := self._access.user:
            if to not in (None, user, *user.addresses):
                self._access.require_owner("list the requests that are addressed to others")
            to = to or user
        filters: dict[str, Any] = {
            "kind": None if kind is None else choice(RequestKind, kind, "kind"),
            "under": () if run_id is None else (await self._store.run(self._tenant, run_id)).lineage,
            "limit": whole(limit, "limit", 1, MAX_LISTED),
            **_names(after=after),
        }
        if not isinstance(to, Caller):
            filters |= _names(to=to)
            return await settle.find(self._store, self._tenant, **filters)
        return await settle.addressed_to(to, self._store, self._tenant, **filters)

    async def briefing(self, id: str, *, by: Caller | None = None) -> Briefing:
        """An open request with its root's input and conversation, for whoever may settle it."""
        return await briefing.read(self._store, self._tenant, id, self._access.identify(by, "by"))

    async def approve(
        self,
        id: str,
        *,
        arguments: Mapping[str, Any] | None = None,
        reason: str = "",
        by: Caller | None = None,
    ) -> None:
        """Approve the request with this id, so that its call can run.

        Raises `RequestNotFound`, `NotAllowed` or `AlreadySettled`.

        Args:
            arguments: They replace those of the same names in the call.
            by: Who decides. By default the owner, or the caller that was given to `via`.
            reason: Recorded for people to read. The model is not told it.
        """
        request, by = await self._entitled(id, RequestKind.APPROVAL, by)
        run = await self._store.run(self._tenant, request.lineage[-1])
        tools = getattr(self._services.agents.get(run.agent), "tools", {})
        decision = settle.approval(recording(run.format, self._store.codec), request, arguments, tools)
        settle.check_may_approve(self._store, request, by, decision, tools)
        await settle.settle(self._store, self._tenant, request, settle.commented(decision, reason), by)

    async def deny(self, id: str, reason: str = "", *, by: Caller | None = None) -> None:
        """Refuse the call that this request is about. The model is told the reason.

        `by` and the errors are those of `approve`.
        """
        await self._settle(id, RequestKind.APPROVAL, {"outcome": "denied", "reason": str(reason)}, by)

    async def answer(self, id: str, value: Any, *, by: Caller | None = None) -> None:
        """Answer a question. A value of the wrong type raises `InvalidInput`, or is asked for again.

        `by` and the other errors are those of `approve`.
        """
        request, by = await self._entitled(id, RequestKind.QUESTION, by)
        run = await self._store.run(self._tenant, request.lineage[-1])
        answer = settle.checked_answer(recording(run.format, self._store.codec), request, value)
        decision = {"outcome": "answered", "value": answer}
        await settle.settle(self._store, self._tenant, request, decision, by)

    async def resolve(
        self,
        id: str | Iterable[str],
        outcome: Literal["done", "retry", "failed"],
        *,
        result: Any = None,
        reason: str = "",
        by: Caller | None = None,
    ) -> None:
        """Settle a doubt, which is a call that may or may not have taken effect.

        With many ids, all that can be settled are, and then the first error is raised. `by` and the errors
        are those of `approve`.

        Args:
            outcome: "done" if it happened, "retry" to run it again, or "failed" to have the call fail.
            result: With "done", what the call is to return.
            reason: Recorded for people to read. The model is not told it.
        """
        decision = settle.commented(settle.resolution(outcome, result), reason)
        ids = [id] if isinstance(id, str) else id
        settling = [self._settle(each, RequestKind.DOUBT, decision, by) for each in ids]
        for error in await asyncio.gather(*settling, return_exceptions=True):
            if error:
                raise error

    async def _settle(self, id: str, kind: RequestKind, decision: Data, by: Caller | None) -> None:
        request, by = await self._entitled(id, kind, by)
        settle.check_result_given(self._store, request, decision)
        if decision.get("result") is not None:
            run = await self._store.run(self._tenant, request.lineage[-1])
            result = recording(run.format, self._store.codec).stored(decision["result"], "Its result")
            decision = {**decision, "result": result}
        await settle.settle(self._store, self._tenant, request, decision, by)

    async def _entitled(self, id: str, kind: RequestKind, by: Caller | None) -> tuple[RequestRecord, Caller]:
        """The request and its decider, if they may settle it. Raises `NotAllowed`.

        Call this before checking the decision, whose errors would tell a stranger what is being asked.
        """
        by = self._access.identify(by, "by")
        request = await settle.fetch(self._store, self._tenant, id, kind)
        settle.check_entitled(request, by)
        return request, by

    async def history(
        self, agent: AgentRef, thread: str, *, limit: int | None = None, before: str | None = None
    ) -> list[ChatMessage]:
        """The thread's messages, oldest first: all, or the last `limit` before the message `before`."""
        address = await self._address(agent, thread)
        limit = None if limit is None else whole(limit, "limit", 1, 2**31)
        return await history.page(self._store, address, limit, before)

    async def tasks(self, agent: AgentRef, thread: str) -> list[Task]:
        """The thread's to-do board, which the `Tasks` augment keeps."""
        address = await self._address(agent, thread)
        boards = await self._services.host.store(TaskStore)
        return list(await self._store.retrying(lambda: boards.board(address)))

    async def _address(self, agent: AgentRef, thread: str) -> AgentId:
        """Every method gets a thread's address here, so that a user is always refused another's."""
        address = AgentId(self._tenant, agent_name(agent), checked_name(thread, "The thread"))
        await self._access.check_thread(self._store, address)
        return address

    async def fork(self, agent: AgentRef, thread: str, *, at: str, to: str) -> None:
        """Begin the thread `to` with a copy of the messages up to the one with id `at`, and no effects."""
        source = await self._address(agent, thread)
        target = AgentId(source.tenant, source.name, checked_name(to, "to="))
        async with self._access.writing(self._store, target):
            await forking.fork(self._store, source, at, target.key)

    async def follow(self, agent: AgentRef, topic: str, *, thread: str | None = None) -> None:
        """Have each publication start a run: on this thread, or without one on a new thread each time."""
        _, known = self._agent(agent)
        starting.check_follower(known)
        follower = await self._follower(agent, thread)
        topic = checked_name(topic, "The topic")
        await self._store.follows.follow(follower, topic)

    async def unfollow(self, agent: AgentRef, topic: str, *, thread: str | None = None) -> None:
        """Undo `follow`. Runs that have been started go on."""
        follower = await self._follower(agent, thread)
        topic = checked_name(topic, "The topic")
        await self._store.follows.unfollow(follower, topic)

    async def _follower(self, agent: AgentRef, thread: str | None) -> AgentId:
        self._access.require_owner("choose who follows a topic, as that gives them what others publish")
        if thread is None:
            return AgentId(self._tenant, agent_name(agent), "")
        return await self._address(agent, thread)

    async def publish(
        self, topic: str, payload: Any, *, id: str | None = None, caller: Caller | None = None
    ) -> int:
        """Start a run for each follower, and give their number. The same `id` again reaches none twice."""
        if caller is not None and not isinstance(caller, Caller):
            raise InvalidInput(f"caller= is a {type(caller).__name__}. Give a Caller.")
        id = new_id() if id is None else checked_name(id, "The publication's id")
        where = TopicId(self._tenant, checked_name(topic, "The topic"))
        by = self._access.identify(caller, "caller")
        origin = self._access.origin
        if self._access.restricts(by):  # or one user could use up the id of another's publication
            id = ownership.prefix_of(by) + id
        return await self._admission.publish(
            by, lambda: topics.publish(self._store, where, payload, id, by, origin)
        )

    async def dead_letters(
        self, *, limit: int = 100, after: UnreadMessage | None = None
    ) -> list[UnreadMessage]:
        """Signals of the wrong type, and the signals and steering that ended runs never read.

        `after` is the last of the page before.
        """
        self._access.require_owner("list dead letters")
        position = (after.run_id, after.number) if after else ("", 0)
        limit = whole(limit, "limit", 1, MAX_LISTED)
        dead = await dead_letters.find(self._store, self._tenant, position, limit)
        return [UnreadMessage.of(each, self._store.codec) for each in dead]

    @overload
    async def schedule(
        self,
        name: str,
        agent: TypedAgent[Any, In],
        input: In,
        *,
        cron: str,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    @overload
    async def schedule(
        self, name: str, agent: TypedAgent[Any, None], *, cron: str, **options: Unpack[ScheduleOptions]
    ) -> None: ...
    @overload
    async def schedule(
        self,
        name: str,
        agent: str,
        input: Any = None,
        *,
        cron: str,
        tz: str = "UTC",
        overlap: Overlap | str = "skip",
        catch_up: bool = False,
        **options: Unpack[StartOptions],
    ) -> None: ...
    async def schedule(
        self,
        name: str,
        agent: AgentRef,
        input: Any = None,
        *,
        cron: str,
        tz: str = "UTC",
        overlap: Overlap | str = "skip",
        catch_up: bool = False,
        **options: Unpack[StartOptions],
    ) -> None:
        """Start a run at each time that `cron` names. The same name again replaces the schedule.

        Args:
            cron: A cron line, such as "0 9 * * 1-5".
            tz: The time zone in which it is read, such as "Europe/Paris".
            overlap: What a due time does while the schedule's last run is unfinished. See `Overlap`.
            catch_up: Start a run for each missed time, and not one for them all.
            options: Those of `start`, except for `id` and `delay`.
        """
        if options.get("id") is not None or options.get("delay") is not None:
            raise InvalidInput("A schedule chooses its runs' ids and times itself. Leave id= and delay= out.")
        asked = self._scheduled_start(agent, input, options)
        name = checked_name(name, "The schedule's name")
        rule = choice(Overlap, overlap, "overlap")
        await schedules.upsert(
            self._store, self._tenant, name, asked, cron, tz, rule, bool(catch_up), replace=True
        )

    def _scheduled_start(self, agent: AgentRef, input: Any, options: StartOptions) -> Start:
        asked, known = self._checked(agent, input, options)
        # The input is only checked here. Each run validates it for itself, and gets defaults of its own.
        asked.admitted(known, self._store.codec)
        return asked.admitted(None, self._store.codec)

    async def schedules(self) -> list[Schedule]:
        """The schedules, in the order of their names."""
        return await schedules.find(self._store, self._tenant, user=self._access.user)

    async def unschedule(self, name: str) -> bool:
        """Remove a schedule, and return whether there was one. Its runs go on."""
        name = checked_name(name, "The schedule's name")
        return await schedules.remove(self._store, self._tenant, name, self._access.user)

    async def pause(self, agent: AgentRef | None = None, *, all_tenants: bool = False) -> None:
        """Hold an agent's runs and all beneath them, or without `agent` the whole tenant's.

        Once this returns, none of them starts an effect. Calls in flight finish.
        """
        target = self._pause_target(agent, all_tenants)
        if isinstance(agent, str):
            await pausing.check_is_known(self._services, target)
        own_worker = self._worker.id if self._worker else None
        await pausing.pause(self._services, target, self._access.is_operator(self._tenant), own_worker)

    async def unpause(self, agent: AgentRef | None = None, *, all_tenants: bool = False) -> bool:
        """Lift the pause that was made with these arguments, and give whether there was one."""
        target = self._pause_target(agent, all_tenants)
        return await pausing.unpause(self._services, target, self._access.is_operator(self._tenant))

    async def pauses(self, *, all_tenants: bool = False) -> list[Pause]:
        """The pauses that hold in this tenant, or in any."""
        tenant = self._pause_target(None, all_tenants).tenant
        return (await Record.read(self._store)).listed(tenant or None)

    def _pause_target(self, agent: AgentRef | None, all_tenants: bool) -> Target:
        self._access.require_owner("make, lift or list pauses")
        if all_tenants:
            if not self._sees_all_tenants:
                raise NotAllowed(
                    "all_tenants= needs the runtime that connect gave, without tenant() or via()."
                )
            self._store.need_erasure("all_tenants=")
        return Target(
            EVERY_TENANT if all_tenants else self._tenant, EVERY_AGENT if agent is None else agent_name(agent)
        )

    async def delete(self, agent: AgentRef, thread: str) -> int:
        """Erase an idle thread with its runs' children, and give the number of runs. Raises `ThreadBusy`."""
        self._access.require_owner("delete a thread, which holds the record of what was approved")
        return await erasing.delete(self._services, await self._address(agent, thread))

    async def prune(self, *, older_than: Duration) -> int:
        """Erase the threads that have been idle for this long, and give their number."""
        self._access.require_owner("prune")
        return await erasing.prune(
            self._services, self._tenant, self._store.clock.now() - seconds(older_than, "older_than")
        )

    async def forget(self, caller_id: str) -> int:
        """Cancel a person's runs, and erase all that is kept of them. Gives the number of threads.

        Raises `ThreadBusy` if another caller's run is unfinished on one of those, once the rest is erased.
        """
        self._access.require_owner("forget a person")
        return await forgetting.forget(self._services, self._tenant, caller_id)

    async def verify(self, run_id: str | None = None, *, allow_unkeyed: bool = False) -> audit.Verification:
        """Check the chains of a run and its children, or of all the tenant's runs.

        With an `audit_key`, an event that was written without one is a finding, unless `allow_unkeyed`.
        """
        self._access.require_owner("verify")
        return await audit.verify(self._store, self._tenant, run_id, allow_unkeyed)

    async def stats(self, *, since: datetime | Duration = 86_400, agent: AgentRef | None = None) -> Stats:
        """The figures of the runs that started since a time, or within a duration: by default a day."""
        self._access.require_owner("read the figures")
        return await stats.read(
            self._store, self._tenant, since, None if agent is None else agent_name(agent)
        )

    async def policies(self) -> dict[str, list[str]]:
        """The policies that workers must have, by name, each with its agents. They hold for every tenant."""
        self._access.require_owner("list the policies")
        return await required_policies.read(self._store)

    async def retire_policy(self, name: str, *, agent: AgentRef | None = None) -> list[str]:
        """Stop requiring a policy of workers, for one agent or all. Gives the agents that had needed it."""
        if self._tenant != DEFAULT_TENANT or self._admission.transport is not None:
            raise NotAllowed(
                "A policy holds for every tenant. Retire it on the runtime that connect gave, "
                "without tenant() or via()."
            )
        return await required_policies.retire(self._store, name, None if agent is None else agent_name(agent))

    async def health(self) -> dict[str, Health]:
        """What each augment of this runtime's worker says of itself."""
        self._access.require_owner("read the augments' health")
        return await extensions.health(
            self._services.augments if self._worker else (), self._services.error_text
        )

    async def serve(self) -> None:
        """Work until SIGTERM or Ctrl-C, then drain. A second signal stops the draining."""
        if self._worker is None:
            raise ConfigError(
                "serve() needs a worker, and this runtime has none. Connect without worker=False."
            )
        await until_told_to_stop(self._worker.stop)

    async def aclose(self) -> None:
        """Close a runtime that `await perdure.connect()` gave. Effects in flight finish first."""
        await held_open.close(self._services)


def _names(**names: str | None) -> dict[str, str]:
    """The filters that were given, each checked as a name."""
    return {what: checked_name(name, what) for what, name in names.items() if name is not None}
