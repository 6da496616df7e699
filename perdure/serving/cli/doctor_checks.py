"""The checks of `perdure doctor`."""

import asyncio
import os
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, Literal

from perdure.agents.extensions import collect
from perdure.agents.registry import registered
from perdure.capabilities.shell import check_sandbox
from perdure.fabric.internals import (
    STRANDED,
    Fleet,
    Missing,
    Store,
    blocked_runs,
    dead_letters,
    missing_policies,
    pauses_in_force,
    required_policies,
    schedules,
    survey,
)
from perdure.fabric.run import MAX_LISTED
from perdure.infrastructure import serving_factory as factory
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import FORMAT, RunRecord
from perdure.serving.cli import wording
from perdure.serving.cli.loading import declared_names, load_agents, load_all

OVERDUE_SECONDS = 60
"""How late a schedule must be to be reported. Cron counts in minutes, so less may be a busy worker."""
MAX_OVERDUE_LISTED = 20
"""The overdue schedules that are named. They share one cause, so more would only bury other findings."""

_KEYS = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "OPENAI_API_KEY",
    "OPENAI_COMPATIBLE_API_KEY",
    "AZURE_OPENAI_API_KEY",
    "ANTHROPIC_FOUNDRY_API_KEY",
    "AWS_BEARER_TOKEN_BEDROCK",
    "GEMINI_API_KEY",
    "GOOGLE_API_KEY",
    "OPENROUTER_API_KEY",
]


@dataclass(frozen=True)
class Finding:
    """One line of the report. Any "problem" makes the command fail."""

    level: Literal["ok", "note", "problem"]
    check: str
    detail: str


def examine(url: str | None, tenant: str, names: Sequence[str]) -> list[Finding]:
    """Run every check. `names` are the agents to check in place of the declared ones."""
    # The files are imported first, outside any event loop, as they are for the other commands.
    of_agents = list(_agents(names))
    apps = _apps(names)

    async def surroundings() -> list[Finding]:
        return [*[each async for each in _connections(url, tenant, apps)], await _sandbox()]

    findings = [*asyncio.run(surroundings()), *_installation()]
    # Agents of one team bring each other along, and a broken file has been reported with the settings.
    told = {each.detail for each in findings}
    return [*findings, *dict.fromkeys(each for each in of_agents if each.detail not in told)]


def _apps(names: Sequence[str]) -> dict[str, factory.App]:
    """The App that a worker would get for each name. `_agents` reports the names that do not load."""
    apps = {}
    for name in names or [""]:
        with suppress(PerdureError):
            apps[name or "perdure.toml"] = load_all([name] if name else None)
    return apps


async def _connections(
    url: str | None, tenant: str, apps: Mapping[str, factory.App]
) -> AsyncIterator[Finding]:
    try:
        settings = factory.load(url=url)
        factory.address(settings.url)
    except PerdureError as error:
        yield Finding("problem", "settings", str(error))
        return
    yield Finding("ok", "settings", f"concurrency {settings.concurrency}, lease {settings.lease:g} s")
    yield Finding("ok", "project", os.path.abspath(factory.ConfigFile().folder))
    for finding in _unused_limits(settings, apps):
        yield finding
    if note := factory.second_database_note(settings):
        yield Finding("note", "project", note)
    for check, findings in [("database", _database(settings, tenant, apps)), ("redis", _redis(settings))]:
        try:
            async for finding in findings:
                yield finding
        except PerdureError as error:
            yield Finding("problem", check, str(error))


def _unused_limits(settings: factory.Settings, apps: Mapping[str, factory.App]) -> Iterator[Finding]:
    """Only a note, as a model may be given as an object, or belong to another program."""
    agents = [agent for app in apps.values() for agent in registered(app.agents, complete=False).values()]
    named = {model for agent in agents for model in agent.profile.models}
    for model in settings.limits.models if named else ():
        if model not in named:
            advice = factory.nearest(model, sorted(named), "named models")
            yield Finding(
                "note", "limits", f'No agent here names the model of limits.models."{model}". {advice}'
            )


_ENCRYPTION = {
    "unsealed": Finding("note", "encryption", "the next process to connect with this key seals the database"),
    "partial": Finding(
        "problem", "encryption", "old rows are in the clear or under an old key. Run: perdure rekey"
    ),
    "rotating": Finding(
        "note", "encryption", "still under an old key. When all workers have both: perdure rekey"
    ),
    "sealed": Finding("ok", "encryption", "all content is sealed"),
}


def _has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    """The fix came in 3.51.3, and was carried back to two older lines."""
    is_patched = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not is_patched


async def _database(
    settings: factory.Settings, tenant: str, apps: Mapping[str, factory.App]
) -> AsyncIterator[Finding]:
    kind, path = factory.address(settings.url)
    if path and _has_wal_reset_bug(sqlite3.sqlite_version_info):
        yield Finding(
            "note",
            "sqlite",
            f"{sqlite3.sqlite_version} has the WAL-reset bug, which can lose a commit. Perdure's routine "
            "checkpoints avoid it. If other programs write to the file, use SQLite 3.51.3 or later.",
        )
    if kind == "memory" or (path and not os.path.exists(path)):
        yield Finding(
            "note", "database", f"{path} is made on first use" if path else "memory:// keeps nothing"
        )
        return
    pending = await factory.pending_sql(settings, check_role=True)
    yield Finding("ok", "database", f"{path or kind} answers")
    if pending:
        advice = "connecting applies it, and so does" if settings.migrate else "run"
        yield Finding(
            "note" if settings.migrate else "problem",
            "schema",
            f"needs a migration; {advice}: perdure migrate",
        )
        return
    yield Finding("ok", "schema", "up to date")
    async with factory.open_backend(settings.url, redis="") as opened:
        backend, encryption = await factory.inspected(opened, settings)
        if finding := _ENCRYPTION.get(encryption):
            yield finding
        for finding in _fleet(await survey(backend)):
            yield finding
        async with factory.open_store(backend, settings) as store:
            for finding in [
                *await _blocked(store),
                *await _paused(store),
                *await _dead_letters(store, tenant),
                *await _overdue(store),
            ]:
                yield finding
            async for finding in _policies(store, apps):
                yield finding


async def _policies(store: Store, apps: Mapping[str, factory.App]) -> AsyncIterator[Finding]:
    if not (required := await required_policies.read(store)):
        return
    yield Finding("ok", "policies", f"workers must have {', '.join(required)}")
    reported = await missing_policies.reports(store)
    workers = await store.backend.scheduler.workers()
    lacking = {f"Worker {each.id}": reported.get(each.id, Missing()) for each in workers}
    for name, app in apps.items():
        shared = collect(name, app.policy, app.middleware, app.augments).policies
        lacking[name] = Missing.find(required, registered(app.agents, complete=False), shared)
    for who, missing in lacking.items():
        if missing.by_agent:
            barred = ", ".join(missing.by_agent)
            detail = f"{who} can execute no run of {barred}. It {missing.explain(required)}"
            yield Finding("problem", "policies", detail)


async def _blocked(store: Store) -> list[Finding]:
    findings = []
    for code, runs in (await blocked_runs(store)).items():
        named = _named(runs, len(runs) == STRANDED)
        show = command("show", runs[0].id, tenant=runs[0].tenant)
        if code == "diverged":
            detail = (
                f"No worker's code could replay {named}. Start a worker with code that can: "
                f"`{show}` says what differs."
            )
        else:
            detail = f"Blocked ({code}): {named}. `{show}` says why, and the way out."
        findings.append(Finding("problem", "runs", detail))
    return findings


async def _paused(store: Store) -> list[Finding]:
    """Paused runs are in no queue, so nothing else shows a pause that has been forgotten."""
    if not (pauses := await pauses_in_force(store)):
        return []
    detail = f"{wording.count(len(pauses), 'pause')} in force. Runs wait for {pauses[0].reason}"
    return [Finding("note", "pauses", detail)]


async def _dead_letters(store: Store, tenant: str) -> list[Finding]:
    dead = await dead_letters.find(store, tenant, ("", 0), MAX_LISTED)
    if not dead:
        return []
    number = wording.count(len(dead), "dead letter") + (" or more" if len(dead) == MAX_LISTED else "")
    advice = f"`{command('show', dead[0].run_id, tenant=tenant)}` has one, and rt.dead_letters() lists all"
    return [Finding("note", "messages", f"{number}, which runs skipped or never read. {advice}.")]


async def _overdue(store: Store) -> list[Finding]:
    due = await store.register.due(await store.database_time() - OVERDUE_SECONDS, MAX_LISTED)
    late = [slip for slip in due if slip.shelf == schedules.SHELF]
    details = [
        f"{_of_tenant(slip.key, slip.tenant)} was due at {wording.moment(slip.due or 0)}. Start a worker."
        for slip in late[:MAX_OVERDUE_LISTED]
    ]
    if late[MAX_OVERDUE_LISTED:]:
        details.append(f"At least {len(late) - MAX_OVERDUE_LISTED:,} more are overdue.")
    return [Finding("problem", "schedule", detail) for detail in details]


def _of_tenant(name: str, tenant: str) -> str:
    return name if tenant == DEFAULT_TENANT else f"{name} (tenant {tenant})"


async def _redis(settings: factory.Settings) -> AsyncIterator[Finding]:
    if not settings.redis:
        return
    # Redis opens in front of a database, and the real one may be absent, behind or down.
    with TemporaryDirectory() as folder:
        async with factory.open_backend(f"sqlite:///{folder}/empty.db", migrate=True) as backend:
            if ping := getattr(backend, "ping", None):
                yield Finding("ok", "redis", f"{await ping()} answers")


def _fleet(fleet: Fleet) -> Iterator[Finding]:
    for worker in fleet.workers:
        yield Finding("ok", "worker", f"{worker.id} has {', '.join(worker.agents) or 'no agent'}")
    if not fleet.workers:
        yield Finding("note", "worker", "none is live")
    groups: dict[tuple[str, bool], list[RunRecord]] = defaultdict(list)
    for run in fleet.stranded:
        groups[run.agent, run.format > FORMAT].append(run)
    cut = len(fleet.stranded) == STRANDED
    for (agent, newer), runs in groups.items():
        advice = "Upgrade the workers" if newer else f"Start a worker that has the agent {agent}"
        yield Finding("problem", "runs", f"No live worker can take {_named(runs, cut)}. {advice}.")


def _named(runs: Sequence[RunRecord], cut: bool) -> str:
    """The ids of the first ten runs, which fit a line or two. `cut` says that `runs` is itself not all."""
    ids = [_of_tenant(run.id, run.tenant) for run in runs[:10]]
    return ", ".join(ids) + (
        "" if len(runs) <= 10 else f" and {len(runs) - 10}{' or more' if cut else ''} others"
    )


async def _sandbox() -> Finding:
    try:
        await check_sandbox(factory.Bubblewrap())
    except (PerdureError, OSError) as error:
        return Finding("note", "sandbox", f"{error} Only Shell needs it.")
    return Finding("ok", "sandbox", "bubblewrap runs commands")


def _installation() -> Iterator[Finding]:
    for check, present in [
        ("extras", {extra: factory.installed(extra) for extra in factory.EXTRAS}),
        ("keys", {key: bool(os.environ.get(key, "").strip()) for key in _KEYS}),
    ]:
        have, lack = (
            [name for name, found in present.items() if found is wanted] for wanted in (True, False)
        )
        yield Finding(
            "note", check, f"present: {', '.join(have) or 'none'}; absent: {', '.join(lack) or 'none'}"
        )


def _agents(names: Sequence[str]) -> Iterator[Finding]:
    try:
        names = names or declared_names()
    except PerdureError as error:
        yield Finding("problem", "agent", str(error))
    for name in names:
        agents: list[Any] = []
        try:
            agents = load_agents(name)
        except PerdureError as error:
            yield Finding("problem", "agent", str(error))
        for agent in agents:
            try:
                for model in agent.profile.models:
                    factory.resolve(model)
                yield Finding("ok", "agent", " uses ".join([agent.name, *agent.profile.models]))
            except PerdureError as error:
                yield Finding("problem", "agent", f"{agent.name}: {error}")
